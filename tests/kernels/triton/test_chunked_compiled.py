"""What the compiler makes of the chunked kernels, for GPUs that aren't here."""

import re

import pytest
import torch
from support.ahead_of_time import (
    SHARED_MEMORY,
    launches,
    matrix_instructions,
    ptxas_complaints,
    registers_and_spills,
)

from attnpin.kernels.recurrent import Division, Scan, record_width
from attnpin.kernels.triton import chunked

FLOAT, BFLOAT, HALF = torch.float32, torch.bfloat16, torch.float16
# Bytes of stack for each thread, in bfloat16 on Hopper. The last is for Triton 3.6.
MOST_SPILLED = {"plan": 0, "prepare": 64, "walk": 64, "walk_back": 0, "pairs": 0, "keys": 256}
_FLOAT_SUM = r'"tt\.reduce".*axis = (\d+).*\n.*\n.*arith\.addf.*\n.*\n.*\(tensor<([\dx]+)xf32'


def empty(*shape, dtype=FLOAT):
    return torch.empty(shape, dtype=dtype, device="meta")


def compiled(arch, passes, K, V, delta, dtype):
    """The kernels of a decoding step in a pool, a packed prefill or its backward pass."""
    k, v = empty(1, 64, 16, K, dtype=dtype), empty(1, 64, 32, V, dtype=dtype)
    g, ids, pool = (
        empty(1, 64, 32),
        empty(1, 64, dtype=torch.int64),
        empty(4, 32, record_width(K, V)),
    )
    call = Scan(k, k, v, g[..., None], g, None if delta else g[0, 0], None, 0.1, delta, delta)
    packed = Division(ids.bool(), ids)
    pooled = Division(None, None, ids[0, :2], ids[:, 0], ids[:, 0].bool())
    with launches(arch) as seen:
        if "decode" in passes:
            chunked.scan(call._replace(initial_PHKV=pool), pooled, pool)
        if "prefill" in passes:
            chunked.scan(call, packed, None)
        if "backward" in passes:
            chunked.scan_gradients(call._replace(initial_PHKV=pool[:1]), packed, v, pool[:1])
    return [launch.compile() for launch in seen]


def assert_sound(kernel, arch, dtype):
    ptx, ir = kernel.asm["ptx"], kernel.asm["ttgir"]
    assert kernel.metadata.shared <= SHARED_MEMORY[arch], kernel.name
    assert not re.search(r"\b(atom|red)\.global|tf32", ptx), kernel.name
    assert bool(matrix_instructions(kernel)) == (dtype != FLOAT and kernel.name != "plan_kernel")
    # Either would let the order of a sum follow a tile's layout.
    assert {shape.split("x")[int(axis)] for axis, shape in re.findall(_FLOAT_SUM, ir)} <= {"1", "2"}
    assert set(re.findall(r"kWidth = (\d+)", ir)) <= {"2"}, kernel.name


def assert_decoding_has_prefills_instructions(kernels):
    decode, prefill = (
        [matrix_instructions(x) for x in part] for part in (kernels[:3], kernels[3:6])
    )
    assert decode == prefill


@pytest.mark.parametrize(
    ("passes", "V", "delta"),
    [
        pytest.param(["decode"], 128, True, marks=pytest.mark.slow),
        *(
            pytest.param(["decode", "prefill", "backward"], *head, marks=pytest.mark.exhaustive)
            for head in [(128, True), (64, False)]
        ),
    ],
)
def test_hopper_has_its_own_instruction_and_little_spilling(passes, V, delta):
    kernels = compiled(90, passes, 128, V, delta, BFLOAT)
    for kernel in kernels:
        name = kernel.name.removesuffix("_kernel")
        assert_sound(kernel, 90, BFLOAT)
        assert registers_and_spills(kernel)[1] <= MOST_SPILLED[name], name
        if name in ("walk", "walk_back", "keys"):
            assert any(kind.startswith("wgmma") for kind in matrix_instructions(kernel)), name
            assert not ptxas_complaints(kernel), name
    if "prefill" in passes:
        assert_decoding_has_prefills_instructions(kernels)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arch", "K", "V", "delta", "dtype"),
    [
        (80, 96, 192, True, BFLOAT),
        (89, 256, 256, False, HALF),
        (90, 1, 1, True, HALF),
        (100, 128, 128, True, BFLOAT),
        (120, 256, 64, True, FLOAT),
    ],
)
def test_other_gpus_heads_and_dtypes(arch, K, V, delta, dtype):
    kernels = compiled(arch, ["decode", "prefill", "backward"], K, V, delta, dtype)
    assert len(kernels) == 12
    for kernel in kernels:
        assert_sound(kernel, arch, dtype)
    assert_decoding_has_prefills_instructions(kernels)
