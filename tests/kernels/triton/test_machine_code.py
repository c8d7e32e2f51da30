"""What ptxas makes of each kernel that has a speed target, for an H100."""

import pytest
import torch
from support.ahead_of_time import launches, ptxas_complaints, registers_and_spills
from support.cases import Case
from support.tiles import product_table, product_tile

from attnpin.dispatch.arguments import checked_call
from attnpin.kernels.triton import attention, primitives

SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
# Bytes for each thread. dk/dv holds two accumulators, and a packed program loops over its turns.
SPILLS = {"key_gradient_kernel": 128}
PACKED_SPILLS = SPILLS | {"forward_kernel": 32, "query_gradient_kernel": 72}
GROUP_KERNELS = ("plan_groups_kernel", "check_ends_kernel")


def assert_clean(seen, spills=SPILLS):
    kernels = [launch.compile() for launch in seen if "index" not in launch.name]
    assert kernels
    found = [(k.name, ptxas_complaints(k), registers_and_spills(k)[1]) for k in kernels]
    assert all(not said and size <= spills.get(name, 0) for name, said, size in found), str(found)
    for kernel in kernels:
        loads = "cp.async.bulk.tensor" if "persistent" in kernel.name else "cp.async.cg.shared"
        assert loads in kernel.asm["ptx"], kernel.name


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("dense", marks=SLOW),
        *(pytest.param(x, marks=EXHAUSTIVE) for x in ("padded", "packed", "paged+packed")),
    ],
)
def test_attention(layout):
    case = Case(layout, ((512, 512),), torch.bfloat16, 128, True, page_size=32)
    q, k, v, keywords = case.build("meta")
    call = checked_call(q, k, v, **keywords)
    with launches(90) as seen:
        out, lse = attention.forward(call, True)
        attention.forward(call._replace(q=q[..., :1, :, :]), True)
        if call.block_table is None:
            attention.backward(call, out, lse, out, lse)
    assert_clean(seen, PACKED_SPILLS if "packed" in layout else SPILLS)


def product_tiles():
    defaults, others = product_table((9, 0), torch.bfloat16)
    for tile in defaults + others:
        sampled = tile in (defaults[0], defaults[-1])
        yield pytest.param(tile, marks=SLOW if sampled else EXHAUSTIVE, id=str(tile))


@pytest.mark.parametrize("tile", list(product_tiles()))
def test_linear_layers_experts_and_their_gradients(tile):
    x = torch.empty(512, 512, dtype=torch.bfloat16, device="meta")
    ends = x.new_empty(1, dtype=torch.int32)
    with launches(90) as seen, product_tile(tile):
        primitives.linear(x, x, x[0])
        primitives.linear(x, x.T, None)
        primitives.grouped_matmul(x, x.T[None], ends)
        primitives.grouped_outer(x, x, ends)
    products = [launch for launch in seen if launch.name not in GROUP_KERNELS]
    assert sum("persistent" in launch.name for launch in products) == 3 * tile.persistent
    assert_clean(products)
