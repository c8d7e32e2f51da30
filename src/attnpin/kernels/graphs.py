"""Capture a function in a CUDA graph, unless it involves the host.

A capture that CUDA itself ends leaves torch's stream and random generator unusable, so whatever
would end one is caught first: copies in an eager call, and waits just before they would happen.
Libraries skip some waits only while a stream is being captured.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnpin.compat.torch import DisableTorchFunction, TorchDispatchMode, dispatch_modes_open
from attnpin.kernels.context import context
from attnpin.records.threads import Setting

_aten = torch.ops.aten
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_}
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Replay(NamedTuple):
    play: Callable[[], Tensor]
    bytes: int = 0  # that it keeps to itself
    options: Any = None  # with which another graph shares its memory


class _WouldWait(Exception):
    pass


def only_capture_watches() -> bool:
    """If so, a kernel may be launched straight from Python, since a graph sees every launch."""
    return context.watched and dispatch_modes_open() == 1


def capture(
    function: Callable[[], Tensor], device: torch.device, beside: Replay | None = None
) -> tuple[Tensor, Replay | None]:
    """`function`'s result, and a replay if it can have one. The first call loads the kernels."""
    watcher = _Watcher(device)
    first = watcher.run(function)
    if watcher.involves_host:
        return first, None
    graph, watcher.capturing = torch.cuda.CUDAGraph(), True
    options = _options(device) if beside is None else beside.options
    with torch.cuda.device(device), torch.cuda.graph(graph, **options), suppress(_WouldWait):
        result = watcher.run(function)

    def replay() -> Tensor:
        graph.replay()
        return result

    return first, None if watcher.involves_host else Replay(replay, options=options)


def _options(device: torch.device) -> dict[str, Any]:
    return {
        "pool": torch.cuda.graph_pool_handle(),
        # torch's own stream for captures belongs to whichever GPU was the first to use it.
        "stream": torch.cuda.Stream(device),
        "capture_error_mode": "thread_local",  # a data loader may go on pinning memory
    }


class _Watcher(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device_type = device.type
        self.capturing = self.involves_host = False

    def run(self, function: Callable[[], Tensor]) -> Tensor:
        with Setting(context, watched=True), self:
            return function()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _tensors((args, tuple((kwargs or {}).values())))
        if self.capturing and any(map(self._holds, given)) and _waits(func, args):
            self.involves_host = True
            raise _WouldWait
        with DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
        self.involves_host |= self._copies(func, given + _tensors(result))
        return result

    def _holds(self, x: Tensor) -> bool:
        return x.device.type == self.device_type

    def _copies(self, func: Any, tensors: list[Tensor]) -> bool:
        if not any(map(self._holds, tensors)):
            return False
        if func is _aten.lift_fresh.default:  # a literal, which has just been copied there
            return True
        # A pointwise kernel takes a single number as an argument.
        pointwise = torch.Tag.pointwise in func.tags
        return any(x.ndim or not pointwise for x in tensors if not self._holds(x))


def _waits(func: Any, args: Any) -> bool:
    if func.overloadpacket in _INDEXING:  # a mask becomes as many indices as it has true entries
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _WAITING.isdisjoint(func.tags)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [x for item in value for x in _tensors(item)] if isinstance(value, (tuple, list)) else []
