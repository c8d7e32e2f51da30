"""A float32 head on a 16-bit body, which stock code can't run and autocast would narrow."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.compat.torch import hook_tables
from attnpin.distributed.modes import Change, shared
from attnpin.records.threads import PerThread


class _Suspended(PerThread):
    autocast: tuple[tuple[str, bool], ...] = ()  # as it was before each open call of a head


_suspended = _Suspended()
_KEY = -1  # torch numbers its hooks from 0


def has_float32_head(root: Any) -> bool:
    """Whether the head is float32 while the body is narrower."""
    weight = getattr(root.get_output_embeddings(), "weight", None)
    return getattr(weight, "dtype", None) == torch.float32 and _narrow_dtype(root) is not None


def keep_head_in_float32(root: Any, narrows: bool = True) -> None:
    """Run `root`'s float32 head in float32 from now on, autocast or not."""
    head = root.get_output_embeddings()
    head.register_forward_pre_hook(_widen)
    head.register_forward_hook(_resume_autocast, always_call=True)
    if narrows and (narrow := _narrowing(root)) is not None:
        root.get_input_embeddings().register_forward_hook(narrow)


def is_kept_in_float32(root: Any) -> bool:
    return _widen in hook_tables(root.get_output_embeddings())[0].values()


def _narrowing(root: Any) -> Any:
    """Widening a tied head widens the embeddings too."""
    body = _narrow_dtype(root)
    wide = root.get_input_embeddings().weight.dtype == torch.float32
    return _NARROWING[body] if body is not None and wide else None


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


def _hooked(root: Any) -> Change:
    """The same hooks under the same key each time, or graphs and traces would not last."""
    tables = *hook_tables(root.get_output_embeddings()), hook_tables(root.get_input_embeddings())[1]

    def make() -> None:
        for table, hook in zip(tables, (_widen, _resume_autocast, _narrowing(root)), strict=True):
            if hook is not None:
                table[_KEY] = hook

    return Change(make, lambda: [table.pop(_KEY, None) for table in tables])


def _narrow_dtype(root: nn.Module) -> torch.dtype | None:
    return next((p.dtype for p in root.parameters() if p.ndim > 1 and p.dtype in _NARROWING), None)


def _widen(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    device_type = args[0].device.type
    _suspended.autocast += ((device_type, torch.is_autocast_enabled(device_type)),)
    torch.set_autocast_enabled(device_type, False)
    return args[0].float(), *args[1:]


def _resume_autocast(*_: Any) -> None:
    if _suspended.autocast:
        torch.set_autocast_enabled(*_suspended.autocast[-1])
        _suspended.autocast = _suspended.autocast[:-1]


def _narrow(dtype: torch.dtype, table: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
    return embeddings.to(dtype)


_NARROWING = {dtype: partial(_narrow, dtype) for dtype in (torch.bfloat16, torch.float16)}
