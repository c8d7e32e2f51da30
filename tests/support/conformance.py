"""What every backend must get right, as checks that take a `Subject`."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import assume
from support.cases import Case
from support.oracle import assert_accurate, results
from torch.utils.checkpoint import checkpoint

import attnpin
from attnpin.backends.base import Backend
from attnpin.backends.registry import BACKENDS
from attnpin.dispatch.arguments import checked_call
from attnpin.dispatch.machines import device_record, installation
from attnpin.records.device import Device
from attnpin.records.request import describe


@dataclass(frozen=True)
class Subject:
    """A backend under test, called as `attnpin.attention` is.

    With `pretend`, it is told that the tensors are on that device, and is run directly: that is
    for mocks and interpreters. Otherwise it is pinned, and reached through the public call.
    """

    backend: Backend
    device: str = "cpu"
    pretend: Device | None = None
    invariant: bool = False
    head_dim: int = 16  # of the fixed examples

    def __str__(self):
        return f"{self.backend.name}-{self.device}"

    def __call__(self, q, k, v, **keywords):
        if self.pretend is None:
            policy = attnpin.Policy(self.backend.name, invariant=self.invariant)
            return attnpin.attention(q, k, v, policy=policy, **keywords)
        call = checked_call(q, k, v, **keywords)
        out, lse = self.backend.run(call, self.request(call))
        return (out, lse) if call.return_lse else out

    def request(self, call):
        device = self.pretend or device_record(call.q.device)
        return describe(call, device, self.invariant, self.invariant)

    def objections(self, q, k, v, **keywords):
        return self.backend.objections(self.request(checked_call(q, k, v, **keywords)))

    def accepts(self, case):
        q, k, v, keywords = case.build(self.device)
        return not self.objections(q, k, v, **keywords)

    @property
    def dtypes(self):
        """Those that it takes, the most sensitive first."""
        return tuple(
            dtype
            for dtype in (torch.float32, torch.bfloat16, torch.float16)
            if self.accepts(Case(dtype=dtype, head_dim=self.head_dim, causal=True))
        )

    def normal(self, *shape):
        """q, k and v of one shape, the head dimension added."""
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(3, *shape, self.head_dim, generator=generator)
        return [x.to(self.device, self.dtypes[0]).clone() for x in values]

    def tensor(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def checked(self, q, k, v, **keywords):
        """`assert_accurate`, with gradients if the backend has them. Skips what it objects to."""
        for training in (True, False):
            q, k, v = (x.detach().requires_grad_(training) for x in (q, k, v))
            reasons = self.objections(q, k, v, **keywords)
            if not reasons:
                return assert_accurate(self, q, k, v, **keywords)
        pytest.skip(reasons[0])


def subjects(**settings):
    """Every backend that can run on this machine, on each device that it can run on."""
    devices = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    found = (Subject(b, device, **settings) for device in devices for b in BACKENDS.values())
    return [s for s in found if s.dtypes and not installation(s.backend).problem]


def check_case(subject, case):
    """For a Hypothesis test: hold as much of `case` as the backend accepts to the accuracy rule."""
    case = case.fitted(subject.accepts)
    assume(case is not None)
    q, k, v, keywords = case.build(subject.device)
    assert_accurate(subject, q, k, v, **keywords)


def _all_zero(*tensors):
    return not any(x.count_nonzero() for x in tensors)


def one_causal_query_sees_every_key(subject):
    q, k, v = subject.normal(1, 6, 2)
    v = torch.zeros_like(v)
    v[:, -1] = 6
    out = subject.checked(torch.zeros_like(q[:, :1]), k, v, causal=True)["out"]
    torch.testing.assert_close(out, torch.ones_like(out))


def nan_in_a_padded_key_goes_nowhere(subject):
    key_mask = subject.tensor([[1, 1, 1, 1, 0, 0]], torch.bool)
    for causal in (False, True):
        q, k, v = subject.normal(1, 6, 2)
        clean = subject.checked(q, k, v, key_mask=key_mask, causal=causal)
        k[0, 4], v[0, 4], v[0, 5] = torch.nan, torch.nan, torch.inf
        dirty = subject.checked(q, k, v, key_mask=key_mask, causal=causal)
        assert torch.equal(clean["out"], dirty["out"])


def a_query_with_every_key_padded_gives_zeros(subject):
    key_mask = subject.tensor([[0, 0, 0, 0], [1, 1, 1, 0]], torch.bool)
    found = subject.checked(*subject.normal(2, 4, 2), key_mask=key_mask)
    assert _all_zero(*(x[0] for x in found.values()))


def a_query_with_every_key_masked_gives_zeros(subject):
    mask = torch.ones(4, 4, dtype=torch.bool, device=subject.device)
    mask[1] = False
    found = subject.checked(*subject.normal(1, 4, 2), mask=mask)
    assert _all_zero(*(found[name][0, 1] for name in ("out", "dq") if name in found))


def a_query_before_the_first_key_has_no_lse(subject):
    q, k, v = subject.normal(1, 5, 2)
    found = subject.checked(q, k[:, :3], v[:, :3], causal=True, return_lse=True)
    assert _all_zero(found["out"][0, :2])
    assert found["lse"][0, :, :2].isneginf().all()


def rows_past_the_last_boundary_give_zeros(subject):
    boundaries = subject.tensor([0, 5, 12])
    found = subject.checked(*subject.normal(16, 2), cu_seqlens_q=boundaries, causal=True)
    assert _all_zero(*(x[12:] for x in found.values()))


def keys_of_a_sequence_without_queries_get_zero_gradients(subject):
    q, k, v = subject.normal(5, 2)
    boundaries = {
        "cu_seqlens_q": subject.tensor([0, 0, 3]),
        "cu_seqlens_k": subject.tensor([0, 2, 5]),
    }
    found = subject.checked(q[:3], k, v, **boundaries)
    assert _all_zero(*(found[name][:2] for name in ("dk", "dv") if name in found))


def a_window_of_three_to_the_left_holds_four_keys(subject):
    q, k, v = subject.normal(1, 8, 2)
    v = torch.eye(8, subject.head_dim).to(v)[None, :, None].repeat(1, 1, 2, 1)
    out = subject.checked(q, k, v, window_size=(3, 0))["out"]
    assert out[0, -1, 0].nonzero().flatten().tolist() == [4, 5, 6, 7]


def sinks_get_their_gradient(subject):
    sinks = subject.tensor([0.5, -1.0], torch.float32).requires_grad_()
    found = subject.checked(*subject.normal(2, 9, 2), sinks=sinks, causal=True)
    assert found["dsinks"].count_nonzero() == 2


def empty_batches_and_sequences_are_valid(subject):
    q, k, v = subject.normal(2, 3, 2)
    assert subject.checked(q[:0], k[:0], v[:0], causal=True)["out"].shape == q[:0].shape
    assert subject.checked(q[:, :0], k, v, causal=True)["out"].shape == q[:, :0].shape
    assert _all_zero(*subject.checked(q, k[:, :0], v[:, :0]).values())


def a_packed_batch_may_hold_no_sequence(subject):
    q, k, v = subject.normal(3, 2)
    assert _all_zero(*subject.checked(q, k, v, cu_seqlens_q=subject.tensor([0])).values())
    subject.checked(q[:0], k[:0], v[:0], cu_seqlens_q=subject.tensor([0, 0]))


def expanded_keys_serve_a_whole_batch(subject):
    q, k, v = subject.normal(3, 7, 2)
    subject.checked(q, k[:1].expand_as(k), v[:, :, :1].expand_as(v), causal=True)


def checkpointing_changes_no_result(subject):
    q, k, v = (x.requires_grad_() for x in subject.normal(2, 9, 2))
    if reasons := subject.objections(q, k, v, causal=True):
        pytest.skip(reasons[0])

    def gradients(wrap):
        q.grad = k.grad = v.grad = None
        wrap(lambda *x: subject(*x, causal=True)).square().sum().backward()
        return q.grad, k.grad, v.grad

    expected = gradients(lambda f: f(q, k, v))
    for reentrant in (False, True):
        found = gradients(lambda f, r=reentrant: checkpoint(f, q, k, v, use_reentrant=r))
        torch.testing.assert_close(found, expected)


def float32_is_not_tf32(subject):
    if torch.float32 not in subject.dtypes:
        pytest.skip("no float32")
    q, k, v = subject.normal(1, 1, 1)
    assert (subject(q * 0, k, torch.full_like(v, 2049.0)) == 2049.0).all()


def inputs_are_left_as_they_were(subject):
    q, k, v = (x.requires_grad_() for x in subject.normal(2, 5, 2))
    keywords = {"key_mask": subject.tensor([[0, 1, 1, 1, 1], [1, 1, 0, 1, 0]], torch.bool)}
    before = [x.detach().clone() for x in (q, k, v, keywords["key_mask"])]
    subject.checked(q, k, v, causal=True, **keywords)
    assert all(map(torch.equal, before, (q, k, v, keywords["key_mask"])))


def dropout_drops_weights_and_rescales_the_rest(subject):
    q, k, v = subject.normal(8, subject.head_dim, 4)
    v = torch.eye(subject.head_dim).to(v)[None, :, None].repeat(8, 1, 4, 1).requires_grad_()
    if reasons := subject.objections(q, k, v, dropout_p=0.25):
        pytest.skip(reasons[0])
    # With v the identity, the output is the weights themselves.
    torch.manual_seed(0)
    found = results(subject, q, k, v, dropout_p=0.25)
    weights, kept = subject(q, k, v).detach(), found["out"] != 0
    assert abs(float(kept.float().mean()) - 0.75) < 0.03
    torch.testing.assert_close(found["out"], weights * kept / 0.75, atol=1e-2, rtol=2e-2)
    upstream = torch.randn(q.shape, generator=torch.Generator().manual_seed(1)).to(q)
    dv = torch.einsum("bqhk,bqhe->bkhe", found["out"].float(), upstream.float())
    torch.testing.assert_close(found["dv"].float(), dv, atol=5e-2, rtol=2e-2)


PITFALLS = (
    one_causal_query_sees_every_key,
    nan_in_a_padded_key_goes_nowhere,
    a_query_with_every_key_padded_gives_zeros,
    a_query_with_every_key_masked_gives_zeros,
    a_query_before_the_first_key_has_no_lse,
    rows_past_the_last_boundary_give_zeros,
    keys_of_a_sequence_without_queries_get_zero_gradients,
    a_window_of_three_to_the_left_holds_four_keys,
    sinks_get_their_gradient,
    empty_batches_and_sequences_are_valid,
    a_packed_batch_may_hold_no_sequence,
    expanded_keys_serve_a_whole_batch,
    checkpointing_changes_no_result,
    float32_is_not_tf32,
    inputs_are_left_as_they_were,
    dropout_drops_weights_and_rescales_the_rest,
)
