"""The self-test passes a kernel that is invariant and names what breaks one that isn't."""

import pytest
import torch

import attnpin
from attnpin.backends.base import Backend
from attnpin.backends.registry import BACKENDS

INVARIANT = attnpin.Policy("flex", invariant=True)
NATIVE = BACKENDS["native"]


class SelfTested(Backend):
    """`native`, with one bit flipped in the calls that `spoils` picks. Takes flex's place."""

    name, summary, limits, invariance = "flex", "", (), "probed"

    def __init__(self, spoils):
        self.spoils, self.runs = spoils, 0

    def run(self, call, request):
        self.runs += 1
        out, lse = NATIVE.run(call, request)
        return (out * (1 + 2**-23) if self.spoils(call) else out), lse


@pytest.mark.parametrize(
    ("spoils", "message"),
    [
        (lambda call: call.q.ndim == 4 and len(call.q) > 1, "neighbours changed"),
        (lambda call: call.q.shape[1] == 1, "decoding changed"),
        (lambda call: call.q.requires_grad, "gradient mode changed"),
        (lambda call: call.layout == "padded", "padding changed"),
        (lambda call: call.layout == "packed", "packing changed"),
        (lambda call: call.layout == "cached", "kind of cache changed"),
        (lambda call: call.layout == "paged", "kind of cache changed"),
        (lambda call: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_kernel_whose_bits_move_is_refused(monkeypatch, qkv, spoils, message):
    monkeypatch.setitem(BACKENDS, "flex", SelfTested(spoils))
    with pytest.raises(attnpin.BackendError, match=f"failed the invariance self-test: .*{message}"):
        attnpin.attention(*qkv, policy=INVARIANT)


def test_the_self_test_runs_once_in_any_mode_and_leaves_the_generator_alone(monkeypatch, qkv):
    backend = SelfTested(lambda call: False)
    monkeypatch.setitem(BACKENDS, "flex", backend)
    state = torch.get_rng_state()
    with torch.inference_mode():
        attnpin.attention(*qkv, policy=INVARIANT)
    runs = backend.runs
    attnpin.attention(*qkv, causal=True, kv_lens=torch.tensor([6, 3]), policy=INVARIANT)
    assert runs > 5
    assert backend.runs == runs + 1
    assert torch.equal(torch.get_rng_state(), state)


def test_the_self_test_can_run_from_inside_a_trace(monkeypatch, qkv):
    class Traceable(SelfTested):
        def run(self, call, request):
            return NATIVE.run(call, request)

    monkeypatch.setitem(BACKENDS, "flex", Traceable(None))
    compiled = torch.compile(attnpin.Attention(INVARIANT), backend="eager", fullgraph=True)
    assert torch.equal(compiled(*qkv), attnpin.attention(*qkv, policy="native"))


def test_explaining_self_tests_only_the_backends_that_could_be_chosen(monkeypatch, qkv):
    backend = SelfTested(lambda call: False)
    monkeypatch.setitem(BACKENDS, "flex", backend)
    with attnpin.record():
        attnpin.attention(*qkv, policy=attnpin.Policy(invariant=True))
    assert backend.runs == 0
