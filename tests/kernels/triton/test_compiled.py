"""Ahead-of-time compilation: what the compiler makes of the kernels for GPUs that aren't here.

With ATTNPIN_TEST_EVERY_TILE=1 this covers every entry of the tile tables, which takes minutes.
"""

import os
import re
from itertools import product

import pytest
import torch
from support.ahead_of_time import (
    SHARED_MEMORY,
    TENSOR_MEMORY_COLUMNS,
    launches,
    matrix_instructions,
    registers_and_spills,
)
from support.cases import FEATURES, STRIDES, Case, restrided
from support.tiles import attention_tile, product_table, product_tile

from attnpin.dispatch.arguments import checked_call
from attnpin.kernels.recurrent import Convolution, Division, Scan
from attnpin.kernels.triton import attention, primitives, recurrent, tiles
from attnpin.kernels.triton import launch as launching

EVERY_TILE = os.environ.get("ATTNPIN_TEST_EVERY_TILE") == "1"
HALF, FLOAT = torch.bfloat16, torch.float32
INSTRUCTION = {90: "wgmma.mma_async", 100: "tcgen05.mma"}


def compiled_attention(arch, case, invariant=False):
    """The kernels of a prefill, a decode step and, unless paged, the backward pass."""
    q, k, v, keywords = case.build("meta")
    call = checked_call(q, k, v, **keywords)
    with launches(arch) as seen:
        out, lse = attention.forward(call, invariant)
        attention.forward(call._replace(q=q[..., :1, :, :]), invariant)
        if call.block_table is None:
            attention.backward(call, out, lse, out, lse)
    return [launch.compile() for launch in seen]


def assert_fits_and_has_one_order(kernel, arch):
    assert kernel.metadata.shared <= SHARED_MEMORY[arch], kernel.name
    assert (kernel.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS
    assert not re.search(r"\b(atom|red)\.global", kernel.asm["ptx"])
    assert "tf32" not in kernel.asm["ptx"]
    assert not kernel.metadata.enable_fp_fusion
    assert set(summed_lengths(kernel)) <= {1, 2}, "a sum whose order follows the layout"


def summed_lengths(kernel):
    reduction = r'"tt\.reduce".*axis = (\d+).*\n.*\n.*arith\.addf.*\n.*\n.*\(tensor<([\dx]+)xf32'
    found = re.findall(reduction, kernel.asm["ttgir"])
    return [int(shape.split("x")[int(axis)]) for axis, shape in found]


def assert_one_matrix_instruction(kernels, arch, dtype):
    kinds = {frozenset(matrix_instructions(kernel)) for kernel in kernels}
    widths = {w for kernel in kernels for w in re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])}
    # A wider operand layout would deal a row's products out to other instructions.
    assert widths <= {"2"}
    if dtype == FLOAT:
        assert kinds == {frozenset()}
    else:
        ((kind,),) = kinds
        assert kind.startswith(INSTRUCTION.get(arch, "mma.sync"))


def causal(head_dim, dtype=HALF, layout="dense", features=()):
    return Case(layout, ((512, 512),), dtype, head_dim, True, frozenset(features), page_size=16)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def attention_variants():
    if EVERY_TILE:
        # A lookup adds to the shared memory, and float32 has the same tiles on every GPU.
        half = product(SHARED_MEMORY, [HALF], (16, 64, 128, 256), ["padded"])
        return [*half, *product([89], [FLOAT], (64, 128, 256), ["padded"])]
    # The widest heads need the most shared memory, and 128 is what most models have.
    more = [(80, HALF, 256), (90, HALF, 256), (100, HALF, 128), (89, FLOAT, 256)]
    return [(90, HALF, 128, "dense"), *(exhaustive(*variant, "dense") for variant in more)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype", "head_dim", "layout"), list(attention_variants()), ids=str
)
def test_attention(arch, dtype, head_dim, layout):
    kernels = compiled_attention(arch, causal(head_dim, dtype, layout))
    kernels = [kernel for kernel in kernels if kernel.name != "index_kernel"]
    for kernel in kernels:
        assert_fits_and_has_one_order(kernel, arch)
        assert bool(matrix_instructions(kernel)) == (dtype == HALF)
    assert summed_lengths(kernels[0])
    assert_one_matrix_instruction(kernels[:2], arch, dtype)


def feature_variants():
    if EVERY_TILE:
        return product(SHARED_MEMORY, (120, 248), ("padded+cached", "paged+packed"))
    return [exhaustive(90, 8, "padded+cached"), (90, 8, "paged+packed")]


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "head_dim", "layout"), list(feature_variants()), ids=str)
def test_every_feature_compiles(arch, head_dim, layout):
    case = causal(head_dim, torch.float16, layout, FEATURES)
    kernels = compiled_attention(arch, case, invariant=True)
    for kernel in kernels:
        assert_fits_and_has_one_order(kernel, arch)
    assert "__assertfail" in kernels[0].asm["ptx"]
    if "packed" in layout:  # the others have a mask, which an invariant policy refuses
        forwards = [kernel for kernel in kernels if kernel.name == "forward_kernel"]
        assert_one_matrix_instruction(forwards, arch, case.dtype)


def test_lengths_strides_and_alignment_share_one_binary():
    hashes = set()
    for (batch, tokens, heads), strides in product(
        [(1, 257, 1), (16, 256, 16), (3, 999, 5)], STRIDES
    ):
        x = restrided(torch.zeros(batch, tokens, heads, 16, dtype=HALF), strides)
        with launches(90) as seen:
            attention.forward(checked_call(x, x, x, causal=batch > 1), invariant=True)
        hashes.add(seen[0].source.hash())
    assert len(hashes) == 1


def product_variants():
    if EVERY_TILE:
        return product(SHARED_MEMORY, (HALF, FLOAT))
    return [(80, HALF), (90, HALF), (100, HALF), (90, FLOAT)]


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype"), list(product_variants()), ids=str)
def test_every_default_product_tile_uses_the_same_instruction(arch, dtype):
    defaults = product_table(divmod(arch, 10), dtype).defaults
    sample = defaults if EVERY_TILE else (defaults[0], defaults[-1])
    kernels = [kernel for tile in sample for kernel in compiled_products(arch, dtype, tile)]
    for kernel in kernels:
        assert_fits_and_has_one_order(kernel, arch)
    assert_one_matrix_instruction(kernels, arch, dtype)
    assert registers_and_spills(kernels[0])[1] == 0


def compiled_products(arch, dtype, tile):
    x, ends = torch.empty(512, 512, dtype=dtype, device="meta"), torch.empty(1, device="meta").int()
    with launches(arch) as seen, product_tile(tile):
        primitives.linear(x, x, x[0])
        if EVERY_TILE:
            primitives.grouped_matmul(x, x[None], ends)
            primitives.batched_matmul(x.T[None], x[None])
            primitives.batched_matmul(x[None, :, 1:], x[None, 1:, ::3])
    return [launch.compile() for launch in seen if "plan" not in launch.name]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("arch", "dtype"), list(product_variants()), ids=str)
def test_the_product_tiles_that_only_tuning_chooses(arch, dtype):
    for tile in product_table(divmod(arch, 10), dtype).others:
        for kernel in compiled_products(arch, dtype, tile):
            assert_fits_and_has_one_order(kernel, arch)
            assert set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])) <= {"2"}


def tuned_attention_variants():
    if EVERY_TILE:
        return [*product(SHARED_MEMORY, [HALF], (64, 128, 256)), *product([89], [FLOAT], (64, 128))]
    return [(90, HALF, 128)]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("arch", "dtype", "head_dim"), list(tuned_attention_variants()), ids=str)
def test_the_attention_tiles_that_only_tuning_chooses(arch, dtype, head_dim):
    """With a lookup, which `tune` doesn't try in every pass, and which needs more memory."""
    q, k, v, keywords = causal(head_dim, dtype, "padded").build("meta")
    call = checked_call(q, k, v, **keywords)
    with launches(arch) as seen:
        for stage, choices in tiles.choices(launching.gpu(q.device), dtype, head_dim).items():
            for tile in choices.tiles:
                with attention_tile(q.device, dtype, head_dim, stage, tile):
                    attention.forward(call._replace(q=q[:, :1]), True)
                    out, lse = attention.forward(call, True)
                    attention.backward(call, out, lse, out, lse)
    kernels = [launch.compile() for launch in seen if launch.name != "index_kernel"]
    for kernel in kernels:
        assert_fits_and_has_one_order(kernel, arch)
    assert_one_matrix_instruction([x for x in kernels if x.name == "forward_kernel"], arch, dtype)


# Triton turns an integer argument of 1 into a constant, which has other methods than a tensor.
@pytest.mark.slow
@pytest.mark.parametrize("size", [1, exhaustive(48)])
def test_the_other_primitives_compile(size):
    x = torch.empty(size, size, dtype=HALF, device="meta")
    integers = torch.empty(size, dtype=torch.int64, device="meta")
    with launches(90) as seen:
        primitives.linear(x, x, None)
        primitives.grouped_matmul(x, x.expand(size, -1, -1), integers)
        primitives.grouped_outer(x, x, integers)
        primitives.row_sum(x)
        primitives.norm(x, x[0], x[0], 1e-5, True, 1.0, FLOAT)
        chosen, statistics = primitives.logprobs(x, integers, 0.7)
        primitives.logprobs_gradient(x, integers, 0.7, statistics, chosen)
        for kind in ("silu", "sigmoid", "gelu", "gelu_tanh", "softplus")[: size + 1]:
            primitives.activation(x, kind)
            primitives.activation_gradient(x, x, kind)
    for launch in seen:
        assert_fits_and_has_one_order(launch.compile(), 90)


@pytest.mark.parametrize(
    ("arch", "size", "width", "delta"),
    [
        pytest.param(90, 48, 128, True, marks=pytest.mark.slow),
        *(
            exhaustive(*variant)
            for variant in [(90, 1, 1, True), (80, 48, 64, False), (100, 48, 512, True)]
        ),
    ],
)
def test_the_recurrent_kernels_compile(arch, size, width, delta):
    def empty(*shape, dtype=FLOAT):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, state = empty(1, size, size, width, dtype=HALF), empty(1, size, width, width)
    gate, ids = empty(1, size, size), empty(1, size, dtype=torch.int64)
    packed = Division(ids.bool(), ids, empty(2, dtype=torch.int32))
    pooled = Division(None, None, packed.cu_seqlens, ids[:, 0], ids[:, 0].bool())
    scan = Scan(x, x, x, gate[..., None], gate, gate[0, 0], state, 0.1, delta, delta)
    taps, inputs = min(size, 4), x.flatten(2)
    held = inputs[:, : taps - 1]
    conv = Convolution(inputs, empty(size * width, taps), inputs[0, 0], held, taps - 1, delta)
    with launches(arch) as seen:
        recurrent.scan(scan, pooled, state)
        recurrent.scan_gradients(scan, packed, x, state)
        recurrent.convolution(conv, pooled, held)
        recurrent.convolution_gradients(conv, packed, inputs, held)
    kernels = [launch.compile() for launch in seen if launch.name != "row_sum_kernel"]
    assert len(kernels) == 7
    for kernel in kernels:
        assert_fits_and_has_one_order(kernel, arch)
        assert arch != 90 or registers_and_spills(kernel)[1] == 0, kernel.name
