"""What ptxas makes of each kernel that has a speed target, for an H100."""

import pytest
import torch
from support.ahead_of_time import launches, ptxas_complaints, registers_and_spills
from support.cases import Case

from attnpin.dispatch.arguments import checked_call
from attnpin.kernels.triton import attention, primitives, products, tiles

SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
# Bytes for each thread. dk/dv holds two accumulators, and a packed program loops over its turns.
SPILLS = {"key_gradient_kernel": 128}
PACKED_SPILLS = SPILLS | {"forward_kernel": 32, "query_gradient_kernel": 72}


def assert_clean(seen, spills=SPILLS):
    kernels = [launch.compile() for launch in seen if "index" not in launch.name]
    assert kernels
    found = [(k.name, ptxas_complaints(k), registers_and_spills(k)[1]) for k in kernels]
    assert all(not said and size <= spills.get(name, 0) for name, said, size in found), str(found)
    assert all("cp.async.cg.shared.global" in kernel.asm["ptx"] for kernel in kernels)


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


@pytest.mark.parametrize(
    "tile",
    [
        pytest.param(tile, marks=EXHAUSTIVE if number else SLOW, id=f"{tile.rows}x{tile.columns}")
        for number, tile in enumerate(tiles._WARPGROUP_PRODUCTS)
    ],
)
def test_a_linear_layer_and_its_gradients(tile, monkeypatch):
    x = torch.empty(512, 512, dtype=torch.bfloat16, device="meta")
    monkeypatch.setattr(products, "product_tile", lambda *_: tile)
    with launches(90) as seen:
        primitives.linear(x, x, x[0])
        primitives.linear(x, x.T, None)
        primitives.linear(x[:496].T, x[:496].T, None)
    assert_clean(seen)
