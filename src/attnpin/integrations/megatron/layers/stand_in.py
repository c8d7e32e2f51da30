"""What the stand-ins share."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from attnpin.compat.torch import DisableTorchFunction
from attnpin.distributed.groups import Group, Sizes
from attnpin.invariance.forwards import Guard

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class StandIn(Guard):
    """Calls the layer's children as modules, so that adapters and DDP's hooks run, and are seen."""

    module: Any
    compute: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.watch(self.compute, args, kwargs)


def unwatched(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For our own arithmetic. It must call no module, which would escape its guard."""

    @wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with DisableTorchFunction():
            return function(*args, **kwargs)

    return run


def group_of(process_group: Any) -> Group | None:
    return Group(process_group) if process_group is not None and process_group.size() > 1 else None


@unwatched
def joined(group: Group, x: Tensor, dim: int, sizes: Sizes | None = None) -> Tensor:
    """The ranks' parts, equal by default. Their gradients are added."""
    return group.gather(x, dim, sizes or [x.shape[dim]] * group.size)


@unwatched
def replicated(group: Group, x: Tensor, dim: int, sizes: Sizes | None = None) -> Tensor:
    """The same, for a result of which Megatron gives every rank the whole gradient."""
    return as_share(group, group.gather(x, dim, sizes or [x.shape[dim]] * group.size, last=True))


def as_share(group: Group, x: Tensor) -> Tensor:
    """Our collectives take each rank's gradient for a share of the whole."""
    if x.requires_grad:
        x.register_hook(lambda grad: grad / group.size)
    return x
