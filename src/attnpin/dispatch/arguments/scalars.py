"""Flags, numbers and windows, which while tracing may be symbolic."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from attnpin.records.call import UNLIMITED

# Wider than any sequence, and small enough that kernels can add it to a 32-bit position.
WIDEST_WINDOW = 2**30
_LONGEST = 2**62  # as good as no bound, and still a 64-bit integer
# Kernels hold these numbers in float32, where a larger one is inf and a smaller one 0.
_LARGEST, _SMALLEST = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, torch.SymBool)):
        value = _plain(name, value)
        if value not in (False, True):
            raise TypeError(f"{name} is {value!r}; it must be True or False.")
    # Branching settles a symbolic condition, such as `queries > 1`, where bool() would keep it.
    return True if value else False  # noqa: SIM210


def checked_number(name: str, value: Any) -> float:
    if type(value) is not float:
        value = _plain(name, value)
        if isinstance(value, bool) or not isinstance(value, (*_SYMBOLIC, Real)):
            raise TypeError(f"{name} is {value!r}; it must be a Python number.")
    if not -_LARGEST <= value <= _LARGEST:
        raise ValueError(f"{name} is {value}; it must be finite, in float32 too.")
    return float(value)


def checked_softcap(value: Any) -> float:
    softcap = checked_number("softcap", value)
    if softcap < _SMALLEST and softcap != 0:
        raise ValueError(
            f"softcap is {softcap}; it must be positive, in float32 too, or None or 0 for no cap."
        )
    return softcap


def checked_dropout(value: Any) -> float:
    probability = checked_number("dropout_p", value)
    if not 0 <= probability < 1:
        raise ValueError(f"dropout_p is {probability}; it must be at least 0 and below 1.")
    return probability


def checked_window(window_size: Any) -> tuple[int, int]:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(
            f"window_size is {window_size!r}; it must be a pair (left, right). "
            "A causal window of W keys, the query's own included, is (W - 1, 0)."
        )
    left, right = window_size
    return _window_side(left, window_size), _window_side(right, window_size)


def _window_side(side: Any, window_size: Any) -> int:
    if side is None:
        return UNLIMITED
    if type(side) is not int:
        side = _plain("window_size", side)
        if not _is_int(side):
            raise TypeError(f"window_size is {window_size!r}; each side must be an int or None.")
    if side < UNLIMITED:
        raise ValueError(
            f"window_size is {window_size!r}; each side must be 0 or more, or -1 for unlimited."
        )
    return WIDEST_WINDOW if side > WIDEST_WINDOW else side


def checked_bound(name: str, value: Any) -> int:
    if type(value) is not int:
        value = _plain(name, value)
        if not _is_int(value):
            raise TypeError(f"{name} is {value!r}; pass a Python int, or leave it out.")
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

        # A bound read from a tensor, as `unpad(tight=True)` gives, has no value to compare yet.
        negative = guard_or_false(value < 0)
    else:
        negative, value = value < 0, value if value < _LONGEST else _LONGEST
    if negative:
        raise ValueError(f"{name} is {value}; a length can't be negative.")
    return value


def is_plain(value: Any) -> bool:
    """To ask before looking for an attribute, which Dynamo can't do on a symbolic number."""
    return type(value) in (int, float, bool) or isinstance(value, _SYMBOLIC)


def _is_int(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, (int, torch.SymInt))


def _plain(name: str, value: Any) -> Any:
    """Python's own number in place of NumPy's. A tensor is refused: reading it waits for a GPU."""
    if is_plain(value):
        return value
    if isinstance(value, Tensor):
        learnable = ", or multiply q by it to learn it" if name == "scale" else ""
        raise TypeError(f"{name} was given a tensor. Pass its .item(){learnable}.")
    dimensions = getattr(value, "ndim", None)
    if dimensions:
        raise TypeError(f"{name} was given an array of shape {list(value.shape)}. Pass one value.")
    return value if dimensions is None else value.item()
