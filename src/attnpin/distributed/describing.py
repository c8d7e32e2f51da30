"""A call's arguments as a number that ranks can compare, and in words for when it differs."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_ODD = 0x5851F42D4C957F2D
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digest_of(values: Mapping[str, Any], device: torch.device) -> Tensor:
    """Equal for equal arguments. Tensors stay on their device, so nothing waits for it."""
    tensors: list[Tensor] = []

    def set_aside(x: Tensor) -> str:
        tensors.append(x)
        return ""

    text = repr(_by_name(values, set_aside))
    total = torch.full((), int(_short_hash(text), 16), device=device)
    for x in tensors:
        total = total * _ODD + _fingerprint(x).to(device)
    return total


def in_words(values: Mapping[str, Any]) -> dict[str, str]:
    return _by_name(values, lambda x: f" with digest {int(_fingerprint(x)) % 2**64:016x}")


def differences(reports: dict[int, dict[str, str]]) -> list[str]:
    lines = []
    for name in dict.fromkeys(name for report in reports.values() for name in report):
        holders: dict[str, list[int]] = {}
        for rank, report in reports.items():
            holders.setdefault(report.get(name, "None"), []).append(rank)
        if len(holders) > 1:
            found = (f"{v} on rank {', '.join(map(str, r))}" for v, r in holders.items())
            lines.append(f"  {name}: {'; '.join(found)}")
    return lines[:8]


def _by_name(values: Mapping[str, Any], contents: Callable[[Tensor], str]) -> dict[str, str]:
    return {name: _text(x, contents) for name, x in sorted(values.items()) if x is not None}


def _text(value: Any, contents: Callable[[Tensor], str]) -> str:
    """An object that isn't plain data counts only by its type."""
    if isinstance(value, Tensor) and not value.is_meta and not hasattr(value, "to_local"):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{contents(value)}"
    if hasattr(value, "tolist") and not isinstance(value, Tensor):  # NumPy's
        value = value.tolist()
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, (list, tuple)):
        text = f"[{', '.join(_text(each, contents) for each in value)}]"
        return text if len(text) < 80 else f"a list with digest {_short_hash(text)}"
    plain = isinstance(value, (bool, int, float, str, range, slice, torch.dtype, type(None)))
    return repr(value) if plain else f"a {type(value).__name__}"


def _fingerprint(x: Tensor) -> Tensor:
    """Each integer, or each row of floats, counts with a weight of its own."""
    kind = _INTEGERS[min(x.element_size(), 8)]
    bits = torch.atleast_1d(x.detach()).contiguous().view(kind)
    if x.is_floating_point() and x.ndim > 2:
        bits = bits.sum(-1, dtype=kind)
    weights = torch.arange(1, bits.numel() + 1, device=x.device) * _ODD
    return (bits.flatten() * (weights ^ (weights >> 29) | 1)).sum()


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:15]  # fits in an int64
