"""What would end a CUDA capture is found beforehand. The meta device stands for the GPU."""

from contextlib import nullcontext

import pytest
import torch
from support.graphs import captures

from attnpin.kernels.graphs import capture

META = torch.device("meta")
CAPTURED = {
    "arithmetic": lambda x: (x * 2).sort(1).values[:, 1:] + torch.arange(5, device=META),
    "a number on the host": lambda x: x * torch.tensor(2.0),
    "sums on the host": lambda x: x * float(torch.ones(3).sum()) * torch.ones(2).tolist()[0],
    "indices on the GPU": lambda x: x[x.argmax(0)],
    "more memory than a CPU's replay keeps": lambda x: x.repeat(2**14, 2**14) + 1,
}
REFUSED = {
    "a copy from the host": lambda x: x + torch.ones(6).to(META),
    "a copy of a number": lambda x: x + torch.tensor(2.0).to(META),
    "a list of indices": lambda x: x[torch.tensor([0, 2])],
}
# The meta device has no values to read, so here the CPU stands for the GPU.
WAITING = {
    "a branch": lambda x: x if x.sum() > 0 else -x,
    "a constant that is read": lambda x: x * int(torch.ones(3).sum()),
    "a literal": lambda x: x + torch.tensor([1.0] * 6),
    "a mask": lambda x: x[x > 0],
    "a write through a mask": lambda x: x.clone().index_put_((x > 0,), x.flatten()),
    "a count": lambda x: x.repeat_interleave(x[:, 0].long(), 0),
}


@pytest.mark.parametrize("name", [*CAPTURED, *REFUSED, *WAITING])
def test_only_what_stays_on_the_card_is_captured(name):
    x = torch.ones(4, 6, device="cpu" if name in WAITING else META)
    function = (CAPTURED | REFUSED | WAITING)[name]
    with captures(nullcontext):
        first, replay = capture(lambda: function(x), x.device)
    assert first.shape == function(x).shape
    assert (replay is not None) == (name in CAPTURED)


def test_a_wait_that_is_skipped_during_a_capture_does_not_prevent_one(monkeypatch):
    x = torch.ones(3)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def function():
        return x if torch.cuda.is_current_stream_capturing() or x.all() else -x

    with captures(nullcontext):
        assert capture(function, x.device)[1].play() is x
