"""`total + a @ b` with a GPU's bits.

A tensor core takes 16-bit factors in ascending blocks along K. In each block:

1. A product is exact, and its exponent is the sum of its factors'.
2. E is the largest exponent among the nonzero products and the accumulator.
3. Each of these terms is cut toward zero to a multiple of 2^(E - kept bits); they add exactly.
4. The sum is cut toward zero to float32, and is the next block's accumulator.

So tile sizes and swapping the operands change no bit, while moving a term to another block does,
and so does `total + dot(a, b)` for `dot(a, b, total)`. Faizan Khattak and Mantas Mikaitis measured
this. Subnormals, overflow and the sign of a zero sum are our guess.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np


class TensorCore(NamedTuple):
    block: int
    kept_bits: int


AMPERE, HOPPER = TensorCore(8, 24), TensorCore(16, 25)
_LEAST_EXPONENT = {"fp16": -14, "bf16": -126}


def of_capability(capability):
    return HOPPER if capability >= (9, 0) else AMPERE


@cache
def _library():
    """NumPy would take over ten times as long."""
    options = ["-shared", "-fPIC", "-O3", "-march=native", "-fno-trapping-math"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "tensor_core.so")
        subprocess.run(["cc", *options, source, "-o", library, "-lm"], check=True)
        return ctypes.CDLL(str(library))


def dot(a_MK, b_KN, total_MN, kind, core):
    """The arrays hold values of `kind`. "fp32" is a chain of fused multiply-adds on any GPU."""
    arrays = [np.array(x, np.float32, order="C") for x in (a_MK, b_KN, total_MN)]
    (M, K), N = a_MK.shape, b_KN.shape[1]
    assert (b_KN.shape, total_MN.shape) == ((K, N), (M, N))
    arguments = (M, N, K, *(ctypes.c_void_p(x.ctypes.data) for x in arrays))
    if kind == "fp32":
        _library().in_a_chain(*arguments)
    else:
        assert K % core.block == 0
        _library().in_blocks(*arguments, *core, _LEAST_EXPONENT[kind])
    return arrays[2]
