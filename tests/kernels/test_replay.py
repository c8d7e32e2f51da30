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


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", REPLAYED)
@torch.no_grad()
def test_a_replay_follows_its_input(name, mode):
    x, function = torch.ones(4, 6), REPLAYED[name]
    with mode():
        first, replay = record(lambda: function(x), CPU)
    assert torch.equal(first, function(x))
    for seed in range(3):
        x.copy_(torch.randn(4, 6, generator=torch.Generator().manual_seed(seed)))
        assert torch.equal(replay.play(), function(x))


FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def small_operators(x, y, z, places):
    """Views keep these in the core's hands, as a model's intermediate results are."""
    x, y, z = x[:], y[:], z[:]
    halves = torch.cat([-x[..., 9:], x[..., :9]], -1)
    stored = torch.zeros(5, 3, 19, dtype=x.dtype).index_copy_(0, places[:], x[0])
    results = [x * y, x + y[0, 0], y - x, halves, torch.cat([x, x * x], 1), stored, x.to(z.dtype)]
    results += [x.transpose(1, 2) * z[0, 0, 0], x.transpose(1, 2).contiguous(), x * z[..., :1]]
    results += [x * z[0, 0, 0, 0], torch.add(x, y, alpha=3), x * 0.1]
    return torch.cat([each.float().flatten() for each in results])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("other", FLOATS)
@torch.no_grad()
def test_small_operators_keep_torchs_bits(dtype, other):
    x, y = torch.ones(2, 4, 3, 19, dtype=dtype), torch.ones(2, 1, 3, 19, dtype=dtype)
    z, places = torch.ones(2, 4, 1, 19, dtype=other), torch.arange(4)
    _, replay = record(lambda: small_operators(x, y, z, places), CPU)
    rng = torch.Generator().manual_seed(0)
    for scale in (1, 1e-20, 1e-4, 1e3, 1e20):  # through subnormals and overflow
        for each in (x, y, z):
            each.copy_(torch.randn(each.shape, generator=rng) * scale)
        places.copy_(torch.randperm(5, generator=rng)[:4])
        found, expected = replay.play(), small_operators(x, y, z, places)
        assert torch.equal(found.isnan(), expected.isnan())
        assert torch.equal(*(each.nan_to_num().view(torch.int32) for each in (found, expected)))


@torch.no_grad()
def test_the_core_runs_a_stretch_of_calls_as_one():
    x = torch.ones(4, 6)
    _, replay = record(lambda: ops.linear(torch.cat([-x[:], x[:] * x[0]]), WEIGHT).half(), CPU)
    with torch.profiler.profile() as profile:
        replay.play()
    assert not [event.name for event in profile.events() if event.name.startswith("aten::")]


@torch.no_grad()
def test_a_place_out_of_range_is_refused_at_each_replay():
    x, places = torch.ones(2, 6), torch.arange(2)
    _, replay = record(lambda: torch.zeros(3, 6).index_copy_(0, places[:], x[:]), CPU)
    places[1] = 3
    with pytest.raises(ValueError, match="out of range"):
        replay.play()


@torch.no_grad()
def test_a_tensor_that_is_given_other_memory_is_followed():
    x = torch.ones(4, 6)
    _, replay = record(lambda: x * x, CPU)
    x.data = torch.full((4, 6), 3.0)
    assert torch.equal(replay.play(), x * x)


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
