"""The private names of torch's compiler, and our one patch to it."""

import sys
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., object])


_OPERATORS_IN_PYTHON = ("torch.nn.functional", "torch.nn.grad", "torch.masked._ops")
_unpatched: dict[Any, Any] = {}  # the class that is patched, and the method that it had


def constant(function: Function) -> Function:
    """Have Dynamo run `function` while tracing and keep its result. Arguments must be plain values.

    This is all that `torch.compiler.assume_constant_result` does, but that imports Dynamo, which
    would add seconds to `import attnpin` and load Triton.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compile_alone(code: CodeType) -> None:
    """Dynamo still inlines this code into the graphs that it traces."""
    from torch._C._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def hide_no_call_from(kind: type) -> None:
    """While a mode of this kind is open, have Dynamo put no operator in its graph unseen.

    It shows modes only the functions that torch lists as overridable, which leaves out
    `F.sigmoid`, `torch._grouped_mm` and whatever was given to `allow_in_graph`.
    """
    if _unpatched or "torch._dynamo" not in sys.modules:  # importing it would take seconds
        return
    from torch._dynamo import variables
    from torch._dynamo.variables.torch_function import dispatch_torch_function

    in_graph: Any = variables.TorchInGraphFunctionVariable
    usual = in_graph.call_function

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        state, function = tx.symbolic_torch_function_state, self.value
        modes = state.mode_stack if state.torch_function_mode_enabled else ()
        if any(isinstance(mode.value, kind) for mode in modes):
            home = getattr(function, "__module__", None) or ""
            if home.split(".")[0] == "torch":
                if home in _OPERATORS_IN_PYTHON or hasattr(torch.ops.aten, function.__name__):
                    return dispatch_torch_function(tx, self, args, kwargs)
            elif isinstance(function, FunctionType):
                inlined = variables.UserFunctionVariable(function, source=self.source)
                return inlined.call_function(tx, args, kwargs)
        return usual(self, tx, args, kwargs)

    in_graph.call_function, _unpatched[in_graph] = call_function, usual


def remove_patch() -> None:
    """Undo `hide_no_call_from`, once any trace on another thread has ended."""
    if _unpatched:
        from torch._dynamo.convert_frame import compile_lock

        with compile_lock:
            for owner, usual in _unpatched.items():
                owner.call_function = usual
            _unpatched.clear()


def before_each_run(function: Callable[[], None], kind: type) -> None:
    """For a `constant` function to call. It acts if the trace began under a mode of this kind.

    A graph can run without a call that any mode sees, so `function` is made one of its guards.
    """
    trace = current_trace()
    if trace is None or getattr(trace.graph, "_attnpin_before_runs", False):
        return
    if not any(isinstance(mode, kind) for mode in trace.graph.torch_function_mode_stack):
        return
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def always(_: Any) -> bool:
        function()
        return True

    def build(builder: Any, _: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(always, [function.__name__], None)

    trace.graph._attnpin_before_runs = True
    install_guard(GlobalStateSource().make_guard(build))


def mark_dynamic(x: Tensor, dimension: int) -> None:
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(x, dimension)


def options_of_mode(mode: str, dynamic: bool | None) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return list_mode_options(mode, dynamic)


def inductor_default(option: str) -> Any:
    from torch._inductor import config

    return getattr(config, option)


class Trace(NamedTuple):
    graph: Any  # the same object throughout one trace
    compiler: str
    backend: Any

    @property
    def inductor_options(self) -> Mapping[str, Any]:
        """Those given to this one `torch.compile`, whose compiler must be "inductor"."""
        return self.backend.config


def current_trace() -> Trace | None:
    """For a `constant` function to call. None if the tracer is not Dynamo."""
    from torch._dynamo.repro.after_dynamo import WrapBackendDebug
    from torch._dynamo.symbolic_convert import InstructionTranslator

    current = InstructionTranslator.current_tx
    try:
        translator = current()
    except AttributeError:  # Dynamo has never run on this thread
        return None
    if translator is None:
        return None
    compiler = translator.output.compiler_fn
    if torch.compiler.is_exporting():
        return Trace(translator.output, "export", compiler)
    if not isinstance(compiler, WrapBackendDebug):  # as when compiling ahead of time
        return Trace(translator.output, "unknown", compiler)
    name = compiler._compiler_name or "unknown"
    return Trace(translator.output, name, compiler._torchdynamo_orig_backend)
