"""Runs Triton kernels on CPU tensors, in Triton's interpreter, with its faults repaired.

Setting TRITON_INTERPRET would change every kernel defined afterwards, Triton's own and
Inductor's too, for the life of the process. Here kernels stay as they are, and each launch is
diverted for as long as `interpreted()` is open.
"""

import types
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from warnings import catch_warnings

import numpy as np
import pytest
import torch
import triton.language as tl
from support import tensor_core
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from attnpin.kernels.triton import launch


class DeviceAssertion(ValueError):
    """What on a GPU would be an asynchronous assertion."""


def _widen(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def _round_to_bfloat16(values):
    rounded = torch.tensor(np.array(values, dtype=np.float32)).bfloat16()
    return rounded.view(torch.uint16).numpy()


def _cast(_, source, dtype, rounding=None):
    """The stock casts truncate to bfloat16, and mangle its subnormals and NaNs."""
    if dtype.scalar == tl.bfloat16:
        return TensorHandle(_round_to_bfloat16(_widen(source)), tl.bfloat16)
    return TensorHandle(_widen(source).astype(interpreter._get_np_dtype(dtype)), dtype.scalar)


def _fma(_, x, y, z):
    """The stock one rounds twice."""
    return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(np.float32), z.dtype)


def _dot(_, a, b, total, precision, imprecise):
    """The stock one is NumPy's, whose bits follow the tile's shape."""
    core = tensor_core.of_capability(launch.capability(None))
    result = tensor_core.dot(_widen(a), _widen(b), total.data, a.dtype.scalar.name, core)
    return TensorHandle(result, tl.float32)


def _assert(_, condition, message):
    if not condition.data.all():
        raise DeviceAssertion(message)


def _extents(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _extents(argument)
        elif isinstance(argument, torch.Tensor) and argument.numel():
            steps = zip(argument.shape, argument.stride(), strict=True)
            last = sum((size - 1) * stride for size, stride in steps)
            yield argument.data_ptr(), argument.data_ptr() + last * argument.element_size()


def _bounded(access, mask_position, extents):
    """`access`, refusing any address that lies in none of the launch's tensors."""

    def checked(builder, pointers, *rest, **named):
        mask = rest[mask_position].data.astype(bool)  # a broadcast comparison comes as integers
        touched = pointers.data[np.broadcast_to(mask, pointers.data.shape)]
        if touched.size:
            low, high = int(touched.min()), int(touched.max())
            if not any(first <= low and high <= last for first, last in extents):
                raise IndexError("a kernel reached outside its tensors")
        rest = (*rest[:mask_position], TensorHandle(mask, tl.int1), *rest[mask_position + 1 :])
        return access(builder, pointers, *rest, **named)

    return checked


@cache
def _rewritten(function):
    # The rewriter adds its own names to the function's globals, so it gets a copy of them.
    copy = types.FunctionType(function.__code__, dict(function.__globals__))
    return interpreter.FunctionRewriter(copy).rewrite_ast()


def _repair(patch, arguments, assertions):
    builder = InterpreterBuilder
    patch.setattr(builder, "cast_impl", _cast)
    patch.setattr(builder, "create_fp_to_fp", _cast)
    patch.setattr(builder, "create_fma", _fma)
    patch.setattr(builder, "create_dot", _dot)
    patch.setattr(builder, "create_assert", _assert)
    extents = list(_extents(arguments))
    patch.setattr(builder, "create_masked_load", _bounded(builder.create_masked_load, 0, extents))
    patch.setattr(builder, "create_masked_store", _bounded(builder.create_masked_store, 1, extents))
    options = replace(interpreter.InterpreterOptions(), debug=assertions, sanitize_overflow=False)
    patch.setattr(interpreter.interpreter_builder, "options", options)
    patch.setattr(JITFunction, "__call__", lambda self, *a, **k: _rewritten(self.fn)(*a, **k))
    patch.setattr(interpreter, "_patch_lang", _patch_language)


_stock_patch_language = interpreter._patch_lang


def _patch_language(_):
    # The stock function patches whichever of these two modules a function's globals hold.
    both = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    scope = _stock_patch_language(both)
    # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
    scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
    return scope


@contextmanager
def interpreted(capability=(9, 0), assertions=True):
    """Send kernel launches to the interpreter, with the tiles and sums of such a GPU."""

    def run(kernel, *arguments, grid, warmup, debug=False, **named):
        executor = interpreter.GridExecutor(_rewritten(kernel.fn), kernel.arg_names, grid)
        # The tensors are on the CPU already; copying them back would count as writing to inputs.
        executor._init_args_hst = lambda arguments, named: (arguments, named)
        executor._restore_args_dev = lambda *_: None
        with pytest.MonkeyPatch.context() as patch, catch_warnings(action="ignore"):  # of NaN
            _repair(patch, (*arguments, *named.values()), debug and assertions)
            try:
                executor(*arguments, **named)
            except InterpreterError as error:
                raise error.__cause__ from None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run)
        patch.setattr(launch, "capability", lambda device: capability)
        yield
