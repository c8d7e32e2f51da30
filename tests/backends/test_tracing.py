"""Each adapter traces whole, forward and backward, and not again for new contents or lengths."""

from dataclasses import replace

import pytest
import torch
from support.cases import Case
from support.oracle import results
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from attnpin.backends import flash2, flash3, flash4, sdpa_efficient
from attnpin.backends.adapting import tables
from attnpin.backends.registry import BACKENDS
from attnpin.dispatch.arguments import checked_call
from attnpin.dispatch.machines import KNOWN_DEVICES
from attnpin.records.device import Device
from attnpin.records.request import describe

pytestmark = pytest.mark.usefixtures("mocks")

H100, CPU = KNOWN_DEVICES["h100"], Device("cpu")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def adapter(name, device, deterministic=False):
    backend = BACKENDS[name]

    def attend(q, k, v, **keywords):
        call = checked_call(q, k, v, **keywords)
        out, lse = backend.run(call, describe(call, device, deterministic, False))
        return (out, lse) if call.return_lse else out

    return attend


def assert_traces_whole(attend, case, compiler):
    """Under default settings, which break the graph at a `nonzero` that `fullgraph` would keep."""
    counter = CompileCounterWithBackend(compiler)
    q, k, v, keywords = case.build()
    torch._dynamo.utils.counters.clear()
    found = results(torch.compile(attend, backend=counter), q, k, v, **keywords)
    assert not torch._dynamo.utils.counters["graph_break"]
    assert counter.frame_count == 1
    torch.testing.assert_close(found, results(attend, q, k, v, **keywords), rtol=0, atol=0)


# The layouts are rewritten by shared code, so between them these rows cover every pair of a layout
# and a way of rewriting it, and every function of every kernel.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device", "layout", "features"),
    [
        ("flash2", H100, "dense", {"alibi", "softcap"}),
        ("flash2", H100, "padded+cached", {"window", "value_dim"}),
        ("flash2", H100, "paged", {"sinks", "lse"}),
        ("flash3", H100, "dense", {"grouped"}),
        ("flash3", H100, "packed", {"softcap"}),
        ("flash3", H100, "paged+packed", {"lse"}),
        ("flash4", H100, "dense", {"window"}),
        ("flash4", H100, "padded", {"sinks", "lse"}),
        ("flash4", H100, "paged", set()),
        ("sdpa_flash", H100, "dense", set()),
        ("sdpa_flash", H100, "cached", {"window"}),
        ("sdpa_flash", H100, "paged+packed", set()),
        ("sdpa_flash", CPU, "packed", {"sinks", "lse", "alibi"}),
        ("sdpa_flash", CPU, "paged+packed", {"grouped"}),
        ("cudnn", H100, "padded+cached", {"mask", "grouped"}),
        ("cudnn", H100, "paged", {"lse"}),
        ("sdpa_efficient", H100, "dense", {"bias", "bias gradient", "grouped"}),
    ],
    ids=lambda x: x if isinstance(x, str) else getattr(x, "type", ""),
)
def test_no_graph_break(name, device, layout, features):
    case = Case(layout, dtype=torch.float16, causal=True, features=features, training=True)
    # With one sequence this dominant, an eager call takes a traced one's route, so bits must match.
    case = replace(case, lengths=((7, 9), (3, 3)), page_size=256 if name == "flash2" else 4)
    assert_traces_whole(adapter(name, device), case, "aot_eager")


@pytest.mark.slow
def test_no_graph_break_in_the_deterministic_efficient_backward():
    case = Case("padded", features={"bias", "bias gradient"}, training=True)
    assert_traces_whole(adapter("sdpa_efficient", H100, deterministic=True), case, "aot_eager")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "device", "layout"),
    [
        ("flash2", H100, "padded"),
        ("flash4", H100, "packed"),
        ("sdpa_flash", CPU, "packed"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_twenty_lengths_compile_twice_under_fullgraph(name, device, layout):
    counter = CompileCounterWithBackend("eager")
    attend = torch.compile(adapter(name, device), backend=counter, fullgraph=True)
    for length in range(5, 65, 3):
        q = torch.randn(2, length, 4, 16, dtype=torch.float16)
        if layout == "packed":
            q, keywords = q[0].clone(), {"cu_seqlens_q": torch.tensor([0, length // 3, length - 1])}
        else:
            keywords = {"key_mask": torch.rand(2, length) < 0.7}
        found = attend(q, q + 1, q + 2, causal=True, **keywords)
        assert torch.equal(found, adapter(name, device)(q, q + 1, q + 2, causal=True, **keywords))
    assert counter.frame_count == 2


@pytest.mark.parametrize(
    ("name", "device", "layout"),
    [
        ("sdpa_flash", CPU, "packed"),
        ("flash2", H100, "cached"),
        ("flash3", H100, "paged"),
        ("flash4", H100, "packed"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_fake_tensors_need_no_values(name, device, layout):
    q, k, v, keywords = Case(layout, dtype=torch.float16).build()
    with FakeTensorMode() as mode:
        q, k, v, keywords = tree_map_only(torch.Tensor, mode.from_tensor, (q, k, v, keywords))
        assert adapter(name, device)(q, k, v, **keywords).shape == q.shape


def _operator_calls():
    q, k, v, _ = Case(dtype=torch.float16).build()
    lengths, settings = torch.tensor([7, 3], dtype=torch.int32), (0.25, True, -1, 0, 0.0)
    yield flash2._from_cache_op, (q, k, v, lengths, None, None, *settings)
    yield flash3._from_cache_op, (q, k, v, lengths, None, None, None, *settings)
    q_BHQD, k_BHKD, v_BHKD = (x.transpose(1, 2) for x in (q, k, v))
    out, *rest = torch.ops.aten._scaled_dot_product_efficient_attention(
        q_BHQD, k_BHKD, v_BHKD, None, True, scale=0.25
    )
    operands = out, q_BHQD, k_BHKD, v_BHKD, None, out, *rest
    yield sdpa_efficient._backward_op, (*operands, 0.0, False, 0.25, False)
    yield tables._flat_op, (q, q.numel())
    leaves = (x.clone().requires_grad_() for x in (q, k, v, torch.zeros(4)))
    yield flash4._forward_op, (*leaves, *[None] * 6, *settings, False, None)


@pytest.mark.slow
def test_the_custom_operators_pass_opcheck():
    for operator, arguments in _operator_calls():
        torch.library.opcheck(operator, arguments)
