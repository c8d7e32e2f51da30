"""A float32 head on a 16-bit body, which stock code can't run and autocast would narrow."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from attnpin.distributed.wrappers import shared


class _Suspended(threading.local):
    def __init__(self) -> None:
        self.autocast: list[tuple[str, bool]] = []  # as it was before each open call of a head


_suspended = _Suspended()


def has_float32_head(root: Any) -> bool:
    """Whether the head is float32 while the body is narrower."""
    weight = getattr(root.get_output_embeddings(), "weight", None)
    return getattr(weight, "dtype", None) == torch.float32 and _narrow_dtype(root) is not None


def keep_head_in_float32(root: Any) -> list[RemovableHandle]:
    """Run `root`'s float32 head in float32, autocast or not, until the handles are removed."""
    return _hook(root, always_call=True)


def _hook(root: Any, always_call: bool) -> list[RemovableHandle]:
    head, table = root.get_output_embeddings(), root.get_input_embeddings()
    handles = [
        head.register_forward_pre_hook(_widen),
        head.register_forward_hook(_resume_autocast, always_call=always_call),
    ]
    body = _narrow_dtype(root)
    # Widening a tied head widens the embeddings too.
    if body is not None and table.weight.dtype == torch.float32:
        handles.append(table.register_forward_hook(partial(_narrow, body)))
    return handles


@contextmanager
def float32_head(root: Any, applies: bool | None = None) -> Iterator[None]:
    """The same for a while, if the model has such a head. Pass `applies` if that is known."""
    if not (has_float32_head(root) if applies is None else applies):
        yield
        return
    with shared(root, _hooked):
        try:
            yield
        finally:
            _resume_autocast()  # in case the head raised


@contextmanager
def _hooked(root: nn.Module) -> Iterator[None]:
    handles = _hook(root, always_call=False)  # or Dynamo would trace anew for each new handle
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _narrow_dtype(root: nn.Module) -> torch.dtype | None:
    narrow = (torch.bfloat16, torch.float16)
    return next((p.dtype for p in root.parameters() if p.ndim > 1 and p.dtype in narrow), None)


def _widen(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    device_type = args[0].device.type
    _suspended.autocast.append((device_type, torch.is_autocast_enabled(device_type)))
    torch.set_autocast_enabled(device_type, False)
    return args[0].float(), *args[1:]


def _resume_autocast(*_: Any) -> None:
    if _suspended.autocast:
        torch.set_autocast_enabled(*_suspended.autocast.pop())


def _narrow(dtype: torch.dtype, table: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
    return embeddings.to(dtype)
