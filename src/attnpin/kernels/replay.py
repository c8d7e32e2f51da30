"""Run a function's kernels again, on the same memory, without the Python that called them.

On CUDA that is a graph. On a CPU it is a list of calls, each bound to its inputs and its output,
of which the core runs each stretch of its own without going back to Python.
The caller must know that the function's path through its code depends on no state that changes,
and that no weight has moved.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnpin.compat.torch import (
    DisableTorchFunction,
    TorchDispatchMode,
    dispatch_modes_open,
    is_collective,
    wait_for,
    writes_in_place,
)
from attnpin.kernels import graphs
from attnpin.kernels.context import context
from attnpin.kernels.cpu import elementwise
from attnpin.kernels.cpu.core import kernels, new_program
from attnpin.kernels.graphs import Replay
from attnpin.records.threads import Setting

# A recording keeps every intermediate result. Past this, the Python that it saves is not the cost.
MOST_BYTES = 2**30
_aten = torch.ops.aten
_ALLOCATING = {
    _aten.empty.memory_format,
    _aten.empty_like.default,
    _aten.new_empty.default,
    _aten.new_empty_strided.default,
}
_COPYING = {_aten.clone.default, _aten._to_copy.default}
_WITH_OUT: dict[Any, Callable[..., Tensor]] = {
    _aten.add.Tensor: torch.add,
    _aten.sub.Tensor: torch.sub,
    _aten.mul.Tensor: torch.mul,
    _aten.neg.default: torch.neg,
    _aten.cat.default: torch.cat,
}
_TELLING = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
_READING = frozenset({"tolist", "numpy", "__array__", "__dlpack__"})


def record(
    function: Callable[[], Tensor], device: torch.device, beside: Replay | None = None
) -> tuple[Tensor, Replay | None]:
    """Call `function` once, and give its result and a replay, unless it reads values on the host.

    Each replay overwrites the result of the one before, and may that of the one it was recorded
    `beside`. Gradients must be off.
    """
    if dispatch_modes_open():  # whoever is observing would miss the replays
        return function(), None
    if device.type == "cuda":
        return graphs.capture(function, device, beside)
    with taping() as tape:
        result = function()
    return result, tape.replay(result)


@contextmanager
def taping() -> Iterator["_Tape"]:
    tape = _Tape(kernels())
    with Setting(context, core=_Core(tape)), _Reads(tape), tape:
        yield tape


def _play(calls: list[Callable[[], object]], kept: list[Tensor], result: Tensor) -> Tensor:
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        for call in calls:
            call()
    return result


class _Tape(TorchDispatchMode):
    def __init__(self, core: Any) -> None:
        super().__init__()
        self.core = core
        self.program: Any = None
        self.own: dict[int, Tensor] = {}  # what the function made, so no other code can move
        self.calls: list[Any] = []
        self.kept: list[Tensor] = []  # the core holds bare pointers to these
        self.bytes = 0
        self.constants: set[int] = set()  # the memory that every replay would fill alike
        self.whole = True

    def replay(self, result: Tensor) -> Replay | None:
        play = partial(_play, self.calls, self.kept, result)
        return Replay(play, self.bytes) if self.whole else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode these arrive whole, and `to` or `reshape` would pass for a view.
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs)
        if (func.is_view and func is not _aten.lift_fresh.default) or func is _aten.detach_.default:
            result = func(*args, **kwargs)
            for x in _tensors(result) if self.whole else ():
                self.own[id(x)] = x
            return result
        # A guard would take this for a call of the model's, if it came by a way that it can't see.
        with Setting(context, core=None), DisableTorchFunction():
            result = func(*args, **kwargs)
        if self.whole:
            result = self._note(func, args, kwargs, result)
        return result

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if func in _ALLOCATING:
            self._keep([result])
            return result
        given, made = _tensors((*args, *kwargs.values())), _tensors(result)
        if func is _aten.lift_fresh.default:  # a literal, which later code may write to
            result = args[0].clone()
            given, made, func = [], [result], _aten.clone.default
        sources = {_memory(x) for x in given}
        constant = sources <= self.constants
        if (not constant and _depends_on_values(func, args)) or torch.Tag.inplace_view in func.tags:
            self.whole = False
        elif writes_in_place(func):
            if not self._in_core(func, args, kwargs, made):
                self.calls.append(partial(func, *args, **kwargs))
            self.constants -= set() if constant else sources
        elif made and not all(_memory(x) in sources for x in made):
            if not self._in_core(func, args, kwargs, made):
                self.calls.append(_writing_to(made, func, args, kwargs))
            self.constants |= {_memory(x) for x in made} if constant else set()
            self._keep(made)
        return result

    def _in_core(self, func: Any, args: Any, kwargs: Any, made: list[Tensor]) -> bool:
        """Give the core this call, if it can do the same."""
        given = _tensors(args)
        if len(made) != 1 or not all(map(self._stays, given)):
            return False
        calls = elementwise.restated(func, args, kwargs, made[0])
        for arguments in calls or ():
            self.add_to_program(self.core.elementwise, arguments)
        self.kept += given
        return calls is not None

    def _stays(self, x: Tensor) -> bool:
        return type(x) is nn.Parameter or (type(x) is Tensor and id(x) in self.own)

    def add_to_program(self, method: Any, arguments: tuple[Any, ...]) -> None:
        if not self.calls or self.calls[-1] is not self.program:
            self.program = new_program()
            self.calls.append(self.program)
        self.program.add(method, arguments)

    def _keep(self, made: list[Tensor]) -> None:
        self.kept += made
        for x in made:
            self.own[id(x)] = x
            self.bytes += x.nbytes
        if self.bytes > MOST_BYTES:
            self.whole = False
            self.calls.clear()
            self.kept.clear()
            self.own.clear()


class _Reads(TorchFunctionMode):
    """These reach a tensor's values without passing through the dispatcher."""

    def __init__(self, tape: _Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in _READING and _memory(args[0]) not in self.tape.constants:
            self.tape.whole = False
        return func(*args, **(kwargs or {}))


class _Core:
    def __init__(self, tape: _Tape) -> None:
        self._tape = tape

    def __getattr__(self, name: str) -> Callable[..., object]:
        return partial(self._call, getattr(self._tape.core, name))

    def _call(self, function: Callable[..., object], *args: Any) -> object:
        self._tape.add_to_program(function, args)
        if self._tape.constants:  # it may have written to one, such as a result of zeros
            self._tape.constants -= set(_pointers(args))
        return function(*args)


def _writing_to(made: list[Tensor], func: Any, args: Any, kwargs: Any) -> Callable[[], object]:
    if func in _COPYING:
        return partial(made[0].copy_, args[0])
    if is_collective(func):
        return partial(_copy_results, made, lambda: wait_for(func(*args, **kwargs)))
    if func in _WITH_OUT:
        return partial(_WITH_OUT[func], *args, **kwargs, out=made[0])
    return partial(_copy_results, made, partial(func, *args, **kwargs))


def _copy_results(made: list[Tensor], call: Callable[[], object]) -> None:
    for old, new in zip(made, _tensors(call()), strict=True):
        old.copy_(new)


def _depends_on_values(func: Any, args: Any) -> bool:
    """Whether the result, or its shape, tells the host something of the inputs' values."""
    if func is _aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _TELLING.isdisjoint(func.tags)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    for item in value if isinstance(value, (tuple, list)) else ():
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (tuple, list)):
            found += _tensors(item)
    return found


def _pointers(args: Any) -> list[int]:
    """Those of the core's views, which are tuples that begin with one."""
    nested = [arg for arg in args if isinstance(arg, tuple) and arg]
    return [arg[0] for arg in nested if isinstance(arg[0], int)] + [
        pointer for arg in nested if not isinstance(arg[0], int) for pointer in _pointers(arg)
    ]


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
