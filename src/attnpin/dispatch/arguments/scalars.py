"""Flags, numbers and windows, which while tracing may be symbolic."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from attnpin.records.call import UNLIMITED

# Wider than any sequence, and small enough that kernels can add it to a 32-bit position.
WIDEST_WINDOW = 2**30


def checked_flag(name: str, value: Any) -> bool:
    is_bool = isinstance(value, (bool, torch.SymBool))
    if not is_bool and (isinstance(value, Tensor) or value not in (False, True)):
        raise TypeError(f"{name} is {value!r}; it must be True or False.")
    # Branching settles a symbolic condition, such as `queries > 1`, where bool() would keep it.
    return True if value else False  # noqa: SIM210


def checked_number(name: str, value: Any) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, (int, torch.SymFloat, Real)):
            raise TypeError(f"{name} is {value!r}; it must be a Python number.")
        value = float(value)
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} is {value}; it must be finite.")
    return value


def checked_softcap(value: Any) -> float:
    softcap = checked_number("softcap", value)
    if softcap < 0:
        raise ValueError(f"softcap is {softcap}; it must be positive, or None or 0 for no cap.")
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
        if not _is_int(side):
            raise TypeError(f"window_size is {window_size!r}; each side must be an int or None.")
        side = _int(side)
    if side < UNLIMITED:
        raise ValueError(
            f"window_size is {window_size!r}; each side must be 0 or more, or -1 for unlimited."
        )
    return WIDEST_WINDOW if side > WIDEST_WINDOW else side


def checked_bound(name: str, value: Any) -> int:
    if type(value) is not int and not _is_int(value):
        raise TypeError(
            f"{name} is of type {type(value).__name__}; pass a Python int, or leave it out."
        )
    if value < 0:
        raise ValueError(f"{name} is {value}; a length can't be negative.")
    return _int(value)


def _is_int(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, (int, torch.SymInt, Integral))


def _int(value: Any) -> Any:
    # int() would fix a symbolic size at its present value.
    return value if isinstance(value, (int, torch.SymInt)) else int(value)
