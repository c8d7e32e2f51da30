"""torch's private names.

A module's own tables (`_modules`, `_parameters`, `_buffers` and those of its hooks) are read
directly wherever they are needed. The contract tests cover them too.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from operator import methodcaller
from types import FrameType
from typing import Any, NamedTuple, TypeVar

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


class Sharding(NamedTuple):
    """How FSDP2 holds one parameter."""

    unit: Any
    is_outermost: bool
    shape: torch.Size  # once gathered
    dim: int
    group: Any  # the process group that shares it out
    replicas: Any  # under HSDP, the one that holds copies of this shard
    device: torch.device
    gathered: Callable[[], Any]  # what passes use in its place; None until the first


def fsdp_shardings(model: Any) -> dict[Any, Sharding]:
    """By the sharded parameter."""
    found, units = {}, [m for m in model.modules() if hasattr(type(m), "unshard")]
    for unit in units:
        state = unit._get_fsdp_state()
        held = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]
        for each in (each for group in held if group for each in group.fsdp_params):
            found[each.sharded_param] = Sharding(
                state,
                unit is units[0],
                each._orig_size,
                each.fsdp_placement.dim,
                getattr(each.mesh_info, "shard_process_group", None),
                getattr(each.mesh_info, "replicate_process_group", None),
                state._device,
                partial(getattr, each, "_unsharded_param", None),
            )
    return found


@contextmanager
def fsdp_silenced(unit: Any) -> Iterator[None]:
    """It makes up no zeros for parameters that have no gradient, and so reduces nothing."""
    groups = vars(unit._get_fsdp_state()).get("_fsdp_param_groups", ())
    eager = [group for group in groups if getattr(group, "reduce_scatter_unused_params", False)]
    try:
        for group in eager:
            group.reduce_scatter_unused_params = False
        yield
    finally:
        for group in eager:
            group.reduce_scatter_unused_params = True


def fsdp_abandon_pass(model: Any) -> None:
    """After an error. torch 2.13 is the first that can."""
    for module in model.modules():
        if hasattr(type(module), "reset_iter_state") and module._get_fsdp_state()._is_root:
            module.reset_iter_state()


@contextmanager
def ddp_silenced(wrapper: Any) -> Iterator[None]:
    """Not even its first pass talks to the other ranks, which may make none."""
    before, wrapper.require_forward_param_sync = wrapper.require_forward_param_sync, False
    try:
        with wrapper.no_sync():
            yield
    finally:
        wrapper.require_forward_param_sync = before


def running_ddp() -> Any:
    """The wrapper whose forward pass this is, if any."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def has_gradient_hooks(parameter: Any) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


class Route(NamedTuple):
    """How a weight was made of a parameter."""

    parameter: Tensor
    node: Any  # that takes the parameter's gradient
    steps: list[Callable[[Tensor], Tensor] | str]  # in order: views, "neg" and "exp"

    @property
    def computes(self) -> bool:
        return not all(map(callable, self.steps))


_SAME_VALUES = ("ToCopyBackward0", "AliasBackward0", "CloneBackward0", "_LocalPartBackward")
_RESHAPES = ("View", "Squeeze", "Unsqueeze", "ReshapeAlias", "UnsafeView")


def route_to_parameter(node: Any) -> Route | None:
    """From a node of autograd's graph. None unless each of its elements comes of one of those."""
    steps: list[Any] = []
    while node is not None and (name := type(node).__name__) != "AccumulateGrad":
        sources = [source for source, _ in node.next_functions if source is not None]
        if len(sources) != 1:
            return None
        if name in ("NegBackward0", "ExpBackward0"):
            steps.append(name[:3].lower())
        elif name.partition("Backward")[0] in _RESHAPES:
            steps.append(methodcaller("view", node._input_metadata[0].shape))
        elif name == "TBackward0":
            steps.append(Tensor.t)
        elif name == "TransposeBackward0":
            steps.append(
                methodcaller("transpose", *map(_signed, (node._saved_dim0, node._saved_dim1)))
            )
        elif name == "PermuteBackward0":
            steps.append(methodcaller("permute", list(map(_signed, node._saved_dims))))
        elif name == "SliceBackward0" and node._saved_step == 1 and node._saved_start is not None:
            dim, start = _signed(node._saved_dim), _signed(node._saved_start)
            steps.append(methodcaller("narrow", dim, start, node._input_metadata[0].shape[dim]))
        elif name not in _SAME_VALUES and ("exp" in steps or not _is_shift(node, sources[0])):
            return None
        node = sources[0]
    return None if node is None else Route(node.variable, node, steps[::-1])


def _is_shift(node: Any, source: Any) -> bool:
    adds = type(node).__name__ == "AddBackward0" and node._saved_alpha == 1
    return adds and node._input_metadata[0].shape == source._input_metadata[0].shape


def _signed(saved: int) -> int:
    return saved - 2**64 if saved >= 2**63 else saved


def is_wanted(route: Route) -> bool:
    """Whether the running backward pass adds to the parameter's `.grad`."""
    try:
        return torch._C._will_engine_execute_node(route.node)
    except RuntimeError:  # `torch.autograd.grad` returns it instead
        return False
