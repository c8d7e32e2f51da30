"""torch's private names.

A module's own tables (`_modules`, `_parameters`, `_buffers` and those of its hooks) are read
directly wherever they are needed. The contract tests cover them too.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

Mode = TypeVar("Mode")

# The attributes in which torch.compile, FSDP1 and activation checkpointing keep what they wrap.
COMPILED = "_orig_mod"
WRAPPED = (COMPILED, "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


assert_async = torch._assert_async
dispatch_modes_open = torch._C._len_torch_dispatch_stack
dual_level = partial(getattr, forward_ad, "_current_level")  # -1 unless forward mode is on
function_modes_enabled = torch._C._is_torch_function_mode_enabled
is_jit_tracing = torch._C._is_tracing
is_transforming = torch._C._are_functorch_transforms_active
saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, True)  # or None
without_dispatch_modes: Callable[[], AbstractContextManager[Any]] = _disable_current_modes


def hook_tables(module: Any) -> tuple[dict[int, Any], dict[int, Any]]:
    """Its forward pre-hooks and hooks, live."""
    return module._forward_pre_hooks, module._forward_hooks


def global_hook_tables() -> tuple[dict[int, Any], dict[int, Any]]:
    return all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks


def writes_in_place(operator: Any) -> bool:
    return operator._schema.is_mutable


def is_collective(operator: Any) -> bool:
    return operator.namespace == "_c10d_functional"


def wait_for(result: Tensor) -> Tensor:
    """A functional collective's."""
    return torch.ops._c10d_functional.wait_tensor(result)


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


def without_innermost_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mode = torch._C._pop_torch_function_stack()
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def mode_stacks() -> tuple[list[Any], list[Any]]:
    """This thread's function modes and dispatch modes."""
    return open_modes(), _get_current_dispatch_mode_stack()


def set_mode_stacks(functions: list[Any], dispatches: list[Any]) -> None:
    while innermost_mode() is not None:
        torch._C._pop_torch_function_stack()
    for mode in functions:
        torch._C._push_on_torch_function_stack(mode)
    while dispatch_modes_open() > len(dispatches):
        torch._C._pop_torch_dispatch_stack(None)


def forget_fused_code(script: Any) -> None:
    """A TorchScript function that has been optimised stays so, whatever it is then called under."""
    with suppress(RuntimeError):  # it has never run
        script._debug_flush_compilation_cache()


def recomputation_in(frame: FrameType) -> tuple[Any, str] | None:
    """For a frame of `torch.utils.checkpoint`, the attribute that holds what it will call again."""
    names = frame.f_code.co_varnames
    if "gen" in names and (steps := frame.f_locals.get("gen")) is not None:
        return steps.gi_frame.f_locals["new_frame"], "recompute_fn"
    if "run_function" in names and "ctx" in names:  # the reentrant kind
        return frame.f_locals["ctx"], "run_function"
    return None


def is_compiled(model: Any) -> bool:
    """Whether any part is."""
    return any(COMPILED in m._modules or m._compiled_call_impl for m in model.modules())


def shallow_copy(module: Any) -> Any:
    """`copy.copy` would run the constructor of a module that FSDP2 manages."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _compiled_call_impl=None)  # that would call the original
    return twin


def without_fsdp_hooks(module: Any) -> Any:
    """A view of `module`, with the same weights, whose calls send nothing between ranks."""
    view = shallow_copy(module)
    view._forward_pre_hooks, view._forward_hooks = (
        OrderedDict(
            (key, hook)
            for key, hook in table.items()
            if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
        )
        for table in hook_tables(module)
    )
    return view


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed keeps only a piece of it here, outside its module's forward."""
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_fsdp_flattened")


def fsdp_cast(unit: Any) -> torch.dtype | None:
    """The `param_dtype` of the policy that `fully_shard` was given."""
    return unit._get_fsdp_state()._mp_policy.param_dtype


def fsdp_group(unit: Any) -> Any:
    """The process group over which a unit's weights are sharded. None if it has none."""
    state = unit._get_fsdp_state()
    # Before torch 2.12 a unit has one group of parameters.
    held = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]
    return held[0] and held[0].mesh_info.shard_process_group


def fsdp_device(unit: Any) -> torch.device:
    return unit._get_fsdp_state()._device


@contextmanager
def fsdp_forward(unit: Any) -> Iterator[None]:
    """What `register_fsdp_forward_method` puts round a method, but closed after an error too."""
    state = unit._get_fsdp_state()
    state._pre_forward(unit, (), {})
    try:
        yield
    finally:
        state._post_forward(unit, (), None)
