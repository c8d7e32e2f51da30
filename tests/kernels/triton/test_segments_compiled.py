"""What the compiler and ptxas make of the attention kernels for sequences of several segments."""

import re
import subprocess
import tempfile

import pytest
import torch
import triton
from support.ahead_of_time import (
    SHARED_MEMORY,
    TENSOR_MEMORY_COLUMNS,
    launches,
    matrix_instructions,
    ptxas_complaints,
    registers_and_spills,
)
from support.cases import Case

from attnpin.dispatch.arguments import checked_call
from attnpin.kernels.triton import attention
from attnpin.kernels.triton.records import SEGMENT

SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
# Bytes for each thread, of values that wait for the end of a segment.
PARKED = {"forward_kernel": 320, "split_kernel": 400, "merge_kernel": 0}


def prefill_and_decode(arch, layout, head_dim, features=(), dtype=torch.bfloat16):
    lengths, window = ((4 * SEGMENT, 4 * SEGMENT),), (2 * SEGMENT, 0)
    case = Case(layout, lengths, dtype, head_dim, True, frozenset(features), window, page_size=32)
    q, k, v, keywords = case.build("meta")
    call = checked_call(q, k, v, **keywords)
    with launches(arch) as seen:
        attention.forward(call, True)
        attention.forward(call._replace(q=q[..., :1, :, :]), True)
    kernels = [launch.compile() for launch in seen if launch.name != "index_kernel"]
    assert [kernel.name for kernel in kernels] == list(PARKED)
    return kernels


def tile_loops(kernel):
    """The machine code of each innermost loop that uses tensor cores."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name]
        code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    jumps = re.finditer(r"BRA.*(\.L_x_\d+)", code)
    spans = [(code.index(f"{jump[1]}:"), jump.end()) for jump in jumps]
    spans = [(start, end) for start, end in spans if "GMMA" in code[start:end]]
    return [
        code[start:end]
        for start, end in spans
        if not any(start <= inner and inner_end < end for inner, inner_end in spans)
    ]


@pytest.mark.parametrize(
    ("layout", "head_dim", "features"),
    [
        pytest.param("dense", 128, (), marks=SLOW),
        pytest.param("dense", 64, (), marks=EXHAUSTIVE),
        pytest.param("padded", 128, (), marks=EXHAUSTIVE),
        pytest.param("packed", 128, (), marks=EXHAUSTIVE),
        pytest.param("paged+packed", 128, (), marks=EXHAUSTIVE),
        pytest.param("paged+packed", 128, ("window", "sinks"), marks=EXHAUSTIVE),
    ],
    ids=str,
)
def test_on_an_h100_nothing_spills_within_a_segment(layout, head_dim, features):
    kernels = prefill_and_decode(90, layout, head_dim, features)
    for kernel in kernels:
        assert not ptxas_complaints(kernel)
        assert registers_and_spills(kernel)[1] <= PARKED[kernel.name], kernel.name
    for kernel in kernels[:2]:
        loops = tile_loops(kernel)
        assert len(loops) == 2 + ("window" in features)
        assert all("LDGSTS" in loop for loop in loops), "keys are not fetched ahead"
        assert not any(re.search(r"\b(LDL|STL)\b", loop) for loop in loops), kernel.name


@EXHAUSTIVE
@pytest.mark.parametrize(
    ("arch", "head_dim", "features", "dtype"),
    [
        (80, 128, ("window", "softcap"), torch.bfloat16),
        (89, 256, (), torch.bfloat16),
        (90, 256, ("sinks",), torch.bfloat16),
        (100, 256, (), torch.bfloat16),
        (100, 128, ("window", "alibi"), torch.float16),
        (120, 128, (), torch.bfloat16),
        (89, 64, ("window",), torch.float32),
    ],
    ids=str,
)
def test_they_fit_and_share_one_matrix_instruction(arch, head_dim, features, dtype):
    prefill, split, merge = prefill_and_decode(arch, "paged+packed", head_dim, features, dtype)
    for kernel in (prefill, split, merge):
        assert kernel.metadata.shared <= SHARED_MEMORY[arch], kernel.name
        assert (kernel.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, kernel.name
        assert not re.search(r"\b(atom|red)\.global|tf32", kernel.asm["ptx"])
        assert not kernel.metadata.enable_fp_fusion
    assert matrix_instructions(prefill) == matrix_instructions(split)
    assert len(matrix_instructions(split)) == (dtype != torch.float32)
