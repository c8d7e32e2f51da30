"""torch's private names. Each is looked up with no default, so that a rename fails loudly.

A module's own tables (`_modules`, `_parameters`, `_buffers` and those of its hooks) are read
directly wherever they are needed. The contract tests cover them too.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

Function = TypeVar("Function", bound=Callable[..., object])
Mode = TypeVar("Mode")

_OPERATORS_IN_PYTHON = ("torch.nn.functional", "torch.nn.grad", "torch.masked._ops")

assert_async = torch._assert_async
dispatch_modes_open = torch._C._len_torch_dispatch_stack
function_modes_enabled = torch._C._is_torch_function_mode_enabled
is_jit_tracing = torch._C._is_tracing
is_transforming = torch._C._are_functorch_transforms_active
without_dispatch_modes: Callable[[], AbstractContextManager[Any]] = _disable_current_modes
without_innermost_mode: Callable[[], AbstractContextManager[Any]] = _pop_mode_temporarily


def hook_tables(module: Any) -> tuple[dict[int, Any], dict[int, Any]]:
    """Its forward pre-hooks and hooks, live."""
    return module._forward_pre_hooks, module._forward_hooks


def global_hook_tables() -> tuple[dict[int, Any], dict[int, Any]]:
    return all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks


def fsdp_cast(unit: Any) -> torch.dtype | None:
    """The `param_dtype` of the policy that `fully_shard` was given."""
    return unit._get_fsdp_state()._mp_policy.param_dtype


def writes_in_place(operator: Any) -> bool:
    return operator._schema.is_mutable


def has_dual_level() -> bool:
    """Whether forward-mode differentiation is on."""
    return forward_ad._current_level >= 0


def version_of(x: Tensor) -> int:
    """Goes up at each write to `x`. An inference tensor has none."""
    return x._version


def base_of(x: Tensor) -> Tensor | None:
    """The tensor that `x` is a view of."""
    return x._base


def open_mode(kind: type[Mode]) -> Mode | None:
    """This thread's innermost `TorchFunctionMode` of that kind."""
    for depth in range(torch._C._len_torch_function_stack() - 1, -1, -1):
        mode = torch._C._get_function_stack_at(depth)
        if isinstance(mode, kind):
            return mode
    return None


def open_modes() -> list[Any]:
    """This thread's, outermost first."""
    return _get_current_function_mode_stack()


def innermost_mode() -> Any:
    depth = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(depth - 1) if depth else None


def recomputation_in(frame: FrameType) -> tuple[Any, str] | None:
    """For a frame of `torch.utils.checkpoint`, the attribute that holds what it will call again."""
    names = frame.f_code.co_varnames
    if "gen" in names and (steps := frame.f_locals.get("gen")) is not None:
        return steps.gi_frame.f_locals["new_frame"], "recompute_fn"
    if "run_function" in names and "ctx" in names:  # the reentrant kind
        return frame.f_locals["ctx"], "run_function"
    return None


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


@cache
def hide_no_call_from(kind: type) -> None:
    """While a mode of this kind is open, have Dynamo put no operator in its graph unseen.

    It shows modes only the functions that torch lists as overridable, which leaves out
    `F.sigmoid`, `torch._grouped_mm` and whatever was given to `allow_in_graph`.
    """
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

    in_graph.call_function = call_function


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
