"""A replay gives what calling the function again would, or there is none."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from attnpin import ops
from attnpin.kernels.replay import record

CPU = torch.device("cpu")
WEIGHT, STACK = torch.randn(6, 6), torch.randn(2, 6, 6)


def accumulated(x):
    total = torch.tensor([1.0] * 6)
    total += x[0]
    return total + torch.zeros(6).add_(x[1])


REPLAYED = {
    "the core's": lambda x: ops.silu(ops.linear(ops.rms_norm(x.T.T, (6,)), WEIGHT)),
    "views and copies": lambda x: torch.cat([-x[:, 3:], x[:, :3]], 1).T.reshape(-1).bfloat16() * 3,
    "several results": lambda x: x.sort(1).values + x.sort(1).indices,
    "writes to fresh tensors": accumulated,
    "an operator that reads values": lambda x: ops.grouped_matmul(
        x, STACK, offs=torch.stack([(x[:, 0] > 0).sum(), torch.tensor(4)]).int()
    ),
    "a constant that is read": lambda x: x * int(torch.ones(3).sum()),
}


@pytest.mark.parametrize("name", REPLAYED)
@torch.no_grad()
def test_a_replay_follows_its_input(name):
    x, function = torch.ones(4, 6), REPLAYED[name]
    first, replay = record(lambda: function(x), CPU)
    assert torch.equal(first, function(x))
    for seed in range(3):
        x.copy_(torch.randn(4, 6, generator=torch.Generator().manual_seed(seed)))
        assert torch.equal(replay(), function(x))


REFUSED = {
    "a branch": lambda x: x if x.sum() > 0 else -x,
    "a list": lambda x: x * x.tolist()[0][0],
    "a mask": lambda x: x[x > 0],
    "the core's result": lambda x: x * float(ops.linear(torch.ones(1, 6), x)[0, 0]),
    "a constant no longer": lambda x: x * float(torch.zeros(4, 6).add_(x)[0, 0]),
    "a shape changed in place": lambda x: (x + 1).unsqueeze_(0),
}


@pytest.mark.parametrize("name", REFUSED)
@torch.no_grad()
def test_a_function_that_reads_values_gets_none(name):
    x = torch.ones(4, 6)
    result, replay = record(lambda: REFUSED[name](x), CPU)
    assert (torch.equal(result, REFUSED[name](x)), replay) == (True, None)


def test_nothing_is_hidden_from_an_observer():
    with FlopCounterMode(display=False):
        assert record(lambda: WEIGHT @ WEIGHT, CPU)[1] is None
