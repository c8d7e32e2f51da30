"""Every tile and kernel of the products gives a row the same bits."""

from itertools import pairwise

import pytest
import torch
from support.ahead_of_time import launches
from support.guarantee import same_bits
from support.tiles import every_product_tile, product_table, product_tile
from torch._dynamo.testing import CompileCounterWithBackend

from attnpin import ops
from attnpin.kernels.triton import launch, primitives, product_tiles
from attnpin.kernels.triton.product_tiles import Product
from attnpin.ops import devices
from attnpin.ops import products as operators

HALF, FLOAT = torch.bfloat16, torch.float32
HOPPER = launch.Gpu("H100", (9, 0), 132)
PERSISTENT = [tile for tile in product_table((9, 0), HALF).defaults if tile.persistent]
SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive


def factors(M, K, N, dtype, device):
    """Half of the columns sum to zero but for rounding, so even 16 bits show a float32 sum's."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, K // 2, generator=generator) ** 3 for rows in (M, N))
    signs = torch.tensor([-1, 1]).repeat(N)[:N, None]
    pairs = ([8 * x, 8 * x], [weight, signs * weight])
    return [torch.cat(pair, 1).to(device, dtype) for pair in pairs]


def every_tile():
    sampled = {(9, 0): (HALF, FLOAT), (8, 0): (HALF,)}
    for capability, dtypes in sampled.items():
        for dtype in (*dtypes, torch.float16):
            defaults = product_table(capability, dtype).defaults
            sample = () if dtype == torch.float16 else (defaults[0], defaults[-1])
            for tile in every_product_tile(capability, dtype):
                name = f"sm{capability[0]}-{dtype}-{tile}"
                marks = SLOW if tile in sample else EXHAUSTIVE
                yield pytest.param(capability, dtype, tile, id=name, marks=marks)


@pytest.mark.parametrize(("capability", "dtype", "tile"), list(every_tile()))
def test_a_tile_gives_the_default_bits_in_every_form(device, capability, dtype, tile):
    if tile not in every_product_tile(launch.capability(torch.device(device)), dtype):
        pytest.skip("it is another GPU's")
    M, K, N = tile.rows + 6, tile.depth + 40, tile.columns + 8
    x, weight = factors(M, K, N, dtype, device)
    bias, ends = weight[:, 0] * 2**-12, torch.tensor([3, 3, M], device=device)
    stack = torch.stack([weight, weight * torch.nan, weight])
    expected, biased = primitives.linear(x, weight, None), primitives.linear(x, weight, bias)
    exact = x.double() @ weight.double().T
    torch.testing.assert_close(expected.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-2)
    assert expected[:, ::2].count_nonzero() > M * N / 4
    with product_tile(tile):
        assert same_bits(primitives.linear(x, weight, bias), biased)
        assert same_bits(primitives.linear(x[-1], weight, None), expected[-1])
        assert same_bits(primitives.linear(x, weight.T.contiguous().T, None), expected)
        assert same_bits(primitives.batched_matmul(x[None], weight.T[None])[0], expected)
        assert same_bits(primitives.grouped_matmul(x, stack.mT, ends), expected)
        assert same_bits(primitives.grouped_matmul(x, stack.mT.contiguous(), ends), expected)
        outer = primitives.grouped_outer(x.T, weight.T, ends.new_tensor([K]))
        assert same_bits(outer[0], expected)


def test_those_factors_show_a_term_in_another_block(device):
    x, weight = factors(20, 168, 16, HALF, device)
    found = primitives.linear(x, weight, None)
    shifted = primitives.linear(x.roll(1, 1), weight.roll(1, 1), None)
    assert (shifted != found)[:, ::2].float().mean() > 0.5
    assert (shifted != found)[:, 1::2].float().mean() < 0.05


@SLOW
def test_persistent_programs_take_many_tiles_and_keep_to_their_groups(device):
    tile = PERSISTENT[-1]
    bounds = [0, 0, 130, 131, 131, 700, 9 * tile.rows]
    x, weight = factors(bounds[-1] + 5, 32, tile.columns + 8, HALF, device)
    x[130] = x[bounds[-1] :] = torch.nan
    stack = torch.stack([weight * (group + 1) for group in range(len(bounds) - 1)])
    with product_tile(tile._replace(persistent=False)):
        whole = primitives.linear(x, weight, None)
        groups = zip(pairwise(bounds), stack, strict=True)
        parts = [primitives.linear(x[slice(*rows)], each, None) for rows, each in groups]
    with product_tile(tile):
        assert same_bits(primitives.linear(x, weight, None), whole)
        found = primitives.grouped_matmul(x, stack.mT, torch.tensor(bounds[1:], device=device))
    assert same_bits(found, torch.cat([*parts, torch.zeros_like(found[:5])]))
    assert found.isnan().any(1).sum() == 1


@EXHAUSTIVE
def test_more_experts_than_a_step_of_the_plan(device):
    chosen = torch.tensor([0, 255, 256, 256, 259], device=device)
    ends = chosen.bincount().cumsum(0)
    stack = torch.arange(260.0, device=device)[:, None, None]
    found = primitives.grouped_matmul(torch.ones(5, 1, device=device), stack, ends)
    assert found[:, 0].tolist() == chosen.tolist()


@pytest.mark.parametrize("fault", [None, "start", "gaps", "depth", "width"])
def test_only_aligned_operands_are_described(fault):
    K, N = 64 + 4 * (fault == "depth"), 64 + 4 * (fault == "width")
    x = torch.zeros(2 * 64 * K, dtype=HALF)[int(fault == "start") :]
    x = x.as_strided((64, K), (K + 8 * (fault == "gaps"), 1))
    with launches(90) as seen, product_tile(PERSISTENT[0]):
        primitives.linear(x, x.new_zeros(N, K), None)
    assert [x.name for x in seen] == ["matmul_kernel" if fault else "persistent_matmul_kernel"]


def test_a_tile_has_one_binary_for_any_number_of_rows():
    x = torch.zeros(32, 64, dtype=HALF)
    with launches(90) as seen, product_tile(product_table((9, 0), HALF).defaults[-1]):
        for rows in (1, 5, 16):
            primitives.linear(x[:rows], x, None)
    assert len({each.source.hash() for each in seen}) == 1


def test_the_defaults_follow_the_shape():
    def default(M, K, N, form="linear", matrices=1):
        return product_tiles.choices(HOPPER, Product(form, HALF, matrices, M, K, N)).default

    assert default(8192, 4096, 4096).persistent
    assert default(65536, 2048, 1536, "grouped", 128).persistent
    assert not default(65536, 2048, 1536, "outer", 128).persistent
    assert default(1, 2048, 151936).swapped
    assert default(256, 2048, 1536, "grouped", 128).swapped
    assert default(1, 6144, 2048).covering(1, 2048) > 0.9 * HOPPER.processors


@SLOW
@pytest.mark.parametrize("cublas", [pytest.param(False, marks=EXHAUSTIVE), True])
def test_a_compiled_layer_chooses_its_tile_at_each_call(device, cublas, monkeypatch):
    monkeypatch.setattr(devices, "primitives", lambda x: primitives)
    monkeypatch.setattr(operators, "_is_for_cublas", lambda x: cublas)
    asked, choices = [], product_tiles.choices
    monkeypatch.setattr(product_tiles, "choices", lambda *x: asked.append(x[1].M) or choices(*x))
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ops.linear, backend=counter, fullgraph=True, dynamic=True)
    for rows in (3, 200):
        inputs = [x.requires_grad_() for x in factors(rows, 32, 24, HALF, device)]
        found = compiled(*inputs)
        assert asked[-1] == rows
        expected = ops.linear(*inputs)
        assert same_bits(found, expected)
        gradients = [torch.autograd.grad(out, inputs, expected) for out in (found, expected)]
        assert all(map(same_bits, *gradients))
    assert counter.frame_count == 1


def test_only_the_weight_gets_its_gradient_from_cublas(device, monkeypatch):
    monkeypatch.setattr(devices, "primitives", lambda x: primitives)
    x, weight = (x.requires_grad_() for x in factors(40, 32, 24, HALF, device))
    grad = torch.randn(40, 24, generator=torch.Generator().manual_seed(1)).to(x)
    monkeypatch.setattr(operators, "_is_for_cublas", lambda x: True)
    out = ops.linear(x, weight)
    with torch.autocast(device, torch.float16):
        d_x, d_weight = torch.autograd.grad(out, (x, weight), grad)
    assert same_bits(d_x[-1], primitives.linear(grad[-1], weight.T, None))
    assert same_bits(d_weight, grad.T @ x.detach())
