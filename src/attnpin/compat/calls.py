"""What calling a module, or a function that `kernels` has made one, would run."""

from typing import Any

from torch import nn
from torch.nn.modules import module as all_modules

_ROUND_FORWARD = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_compiled_call_impl",
)
_GLOBAL_HOOKS = (
    all_modules._global_forward_pre_hooks,
    all_modules._global_forward_hooks,
    all_modules._global_backward_pre_hooks,
    all_modules._global_backward_hooks,
)


def runs_only_forward(module: nn.Module) -> bool:
    """Whether no hook or compiler would miss a call of it."""
    return not (any(map(vars(module).get, _ROUND_FORWARD)) or any(_GLOBAL_HOOKS))


def is_kernelized(function: Any, caller: nn.Module) -> bool:
    """Whether `kernelize` may have put something else behind a function that this module calls."""
    for wrapper in (function, *vars(caller).get("_kernel_funcs", {}).values()):
        if isinstance(wrapper, nn.Module) and "forward" in vars(wrapper):
            return True
    return False


def gate_of(experts: Any) -> Any:
    """The function that makes the input of experts' second product from their first."""
    return getattr(experts._apply_gate, "__func__", None)
