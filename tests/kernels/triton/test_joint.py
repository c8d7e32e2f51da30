"""The kernels that save a decoding step launches."""

import pytest
import torch
from support import models
from support.ahead_of_time import SHARED_MEMORY, launches, ptxas_complaints, registers_and_spills
from support.bits import normal
from support.tiles import every_product_tile, product_tile

import attnpin
from attnpin.bench import counts
from attnpin.kernels.triton import primitives, products

EXHAUSTIVE = pytest.mark.exhaustive


def tiles(capability, dtype):
    found = every_product_tile(capability, dtype)
    return [tile for tile in found if tile.rows * tile.columns <= products._MOST_JOINT_SUMS]


def operands(widths, dtype, device):
    def draw(*shape, seed):
        return normal(*shape, seed=seed).to(device, dtype)

    weights = [draw(width, 40, seed=index) for index, width in enumerate(widths)]
    return draw(1, 18, 40, seed=5), weights, [None, *(draw(n, seed=n) for n in widths[1:])]


def check_products(dtype, device):
    x, weights, biases = operands((70, 20, 1), dtype, device)
    apart = [primitives.linear(x, *each) for each in zip(weights, biases, strict=True)]
    assert list(map(torch.equal, primitives.linears(x, weights, biases), apart)) == [True] * 3
    x, weights, biases = operands((70, 70), dtype, device)
    gate, up = (primitives.linear(x, *each) for each in zip(weights, biases, strict=True))
    found = primitives.gated_linear(x, weights, biases, "silu")
    assert torch.equal(found, primitives.gated(gate, up, "silu"))
    assert not torch.equal(found, primitives.gated(up, gate, "silu"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_joint_products_have_the_separate_ones_bits(device, dtype):
    check_products(dtype, device)


@EXHAUSTIVE
@pytest.mark.parametrize("tile", every_product_tile((9, 0), torch.bfloat16), ids=str)
def test_so_they_do_with_every_tile(device, tile):
    with product_tile(tile):
        check_products(torch.bfloat16, device)


def test_keys_and_values_reach_their_places_and_no_other(device):
    k, v = normal(3, 9, 120).to(device), normal(3, 9, 8, seed=1).to(device)
    cache = torch.zeros(4, 9, 2, 128, device=device).transpose(1, 2)  # as vLLM lays it out
    places, expected = torch.tensor([5, 0, 6], device=device), cache.clone()
    expected[places // 2, places % 2] = torch.cat([k, v], -1)
    primitives.store(k, v, places, cache[..., :120], cache[..., 120:])
    assert torch.equal(cache, expected)


@pytest.mark.slow
def test_a_decoding_step_launches_twelve_kernels_a_layer(
    interpreter, triton_operators, monkeypatch
):
    from triton.runtime.jit import JITFunction

    seen, run = [], JITFunction.run
    monkeypatch.setattr(JITFunction, "run", lambda *a, **k: seen.append(a[0]) or run(*a, **k))
    totals = []
    for layers in (1, 2):
        sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": layers}
        model = models.tiny("qwen3", torch.bfloat16, **sizes)
        step = counts.decoding(attnpin.pin(model, attnpin.Policy("triton", invariant=True)))
        step()
        step = counts.decoding(model)
        seen.clear()
        step()
        totals.append(len(seen))
    assert totals[1] - totals[0] == 11  # and torch adds the MLP's result


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def machine_code_variants():
    for arch in (90, 80, 100):
        for tile in tiles(divmod(arch, 10), torch.bfloat16):
            is_sample = arch == 90 and tile[:3] == (16, 64, 128)
            yield pytest.param(arch, tile, marks=pytest.mark.slow if is_sample else EXHAUSTIVE)


@pytest.mark.parametrize(("arch", "tile"), list(machine_code_variants()), ids=str)
def test_machine_code(arch, tile):
    x, wide, narrow = empty(8, 2048), empty(2048, 2048), empty(1024, 2048)
    k, pages = empty(8, 8, 128), empty(4, 32, 8, 128)
    with launches(arch) as seen, product_tile(tile):
        primitives.linears(x, [wide, narrow, narrow], [None, narrow[0, :1024], None])
        primitives.gated_linear(x, [wide, wide], [None, None], "silu")
        primitives.store(k, k, empty(8, dtype=torch.long), pages, pages)
    assert len(seen) == 3
    for kernel in (each.compile() for each in seen):
        assert (ptxas_complaints(kernel), registers_and_spills(kernel)[1]) == ([], 0), kernel.name
        assert kernel.metadata.shared <= SHARED_MEMORY[arch], kernel.name
