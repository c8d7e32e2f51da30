"""Reach a model's parts without going round what DDP, FSDP2 and accelerate do in its forward."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.records.torch_internals import fsdp_cast

_GENERATE = "_attnpin_generate"
# The attributes in which torch.compile, FSDP1 and activation checkpointing keep what they wrap.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

# For each module and change to it that `shared` has open: how many use it, and what undoes it.
_users: Counter[Any] = Counter()
_undo: dict[Any, ExitStack] = {}
_lock = threading.RLock()


def unwrap(model: nn.Module) -> Any:
    """The model inside any wrappers from PEFT, DDP, FSDP or torch.compile."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a loaded transformers model, such as "
            "AutoModelForCausalLM.from_pretrained(name) returns."
        )
    inner = next((model._modules[key] for key in _WRAPPED if key in model._modules), None)
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        inner = model.module
    elif any(kind.__module__.startswith("peft.") for kind in type(model).__mro__):
        inner = model._modules.get("base_model") or model._modules.get("model")
    return model if inner is None else unwrap(inner)


def plain_name(name: str) -> str:
    """A module's or a tensor's dotted name, as it would be if no layer were wrapped."""
    wrapping = ("", *_WRAPPED, "base_layer", "original_module")
    return ".".join(part for part in name.split(".") if part not in wrapping)


def path_to(model: nn.Module, target: nn.Module) -> list[nn.Module]:
    """Every module from `model` down to `target`, both included."""
    name = next(name for name, module in nn.Module.named_modules(model) if module is target)
    path: list[Any] = [model]
    for part in filter(None, name.split(".")):
        path.append(path[-1]._modules[part])
    return path


def without_ddp(model: nn.Module) -> Any:
    """The outermost wrapper that is neither DDP's nor torch.compile's. It talks to no other rank
    unless the weights are sharded."""
    path = path_to(model, unwrap(model))
    replicating = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    return next(m for m in path if not isinstance(m, replicating) and "_orig_mod" not in m._modules)


def is_compiled(model: nn.Module) -> bool:
    """Whether any part is, and so would be traced again for each new shape."""
    return any("_orig_mod" in m._modules or m._compiled_call_impl for m in model.modules())


def is_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on it. A build of torch may have no such function."""
    return hasattr(type(module), "unshard")


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed keeps only a piece of it here, outside its module's forward."""
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_fsdp_flattened")


def gathered_dtype(model: nn.Module) -> torch.dtype | None:
    """What FSDP2 casts the weights to as it gathers them, if anything."""
    casts = (fsdp_cast(module) for module in model.modules() if is_unit(module))
    return next(filter(None, casts), None)


def compute_dtype(model: nn.Module) -> torch.dtype:
    """That of the weights in a forward pass."""
    return gathered_dtype(model) or next(
        p.dtype for p in unwrap(model).parameters() if p.is_floating_point()
    )


def as_prepared(model: nn.Module) -> AbstractContextManager[Any]:
    """The autocast that accelerate put round one wrapper's forward, for code that skips it."""
    if not any("_original_forward" in vars(module) for module in path_to(model, unwrap(model))):
        return nullcontext()
    from accelerate.utils import get_mixed_precision_context_manager

    return get_mixed_precision_context_manager(native_amp=True)


@contextmanager
def shared(
    module: nn.Module, change: Callable[[nn.Module], AbstractContextManager[None]]
) -> Iterator[None]:
    """Enter `change(module)` for the first of any overlapping users, and leave it with the last."""
    key = id(module), change
    with _lock:
        if key not in _undo:
            undo = ExitStack()
            undo.enter_context(change(module))
            _undo[key] = undo
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if _users[key] == 0:
                del _users[key]
                _undo.pop(key).close()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Shared by the model inside, since threads may reach it through different wrappers."""
    root = unwrap(model)
    inside = set(root.modules())
    with shared(root, _evaluating), ExitStack() as wrappers:
        for module in model.modules():
            if module not in inside:
                wrappers.enter_context(shared(module, _not_training))
        yield


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    flags = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in flags:
            module.training = training


@contextmanager
def _not_training(module: nn.Module) -> Iterator[None]:
    training, module.training = module.training, False
    try:
        yield
    finally:
        module.training = training


@contextmanager
def gathered(units: list[Any]) -> Iterator[None]:
    """Make these units' weights whole, and then put back any that were sharded."""
    were_sharded = []
    for unit in units:
        before = list(unit.parameters())
        unit.unshard()
        if any(old is not new for old, new in zip(before, unit.parameters(), strict=True)):
            were_sharded.append(unit)
    try:
        yield
    finally:
        for unit in were_sharded:
            unit.reshard()


def reshard(model: nn.Module) -> None:
    """FSDP2 leaves some weights whole after a forward pass, for a backward that may never come."""
    for module in model.modules():
        if is_unit(module):
            module.reshard()  # type: ignore[operator]


def shallow_copy(module: nn.Module) -> Any:
    """`copy.copy` would run the constructor of a module that FSDP2 manages."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _compiled_call_impl=None)  # that would call the original
    return twin


def without_fsdp_hooks(module: nn.Module) -> nn.Module:
    """A view of `module`, with the same weights, whose calls send nothing between ranks."""
    view = shallow_copy(module)
    for table in ("_forward_pre_hooks", "_forward_hooks"):
        vars(view)[table] = OrderedDict(
            (key, hook)
            for key, hook in vars(module)[table].items()
            if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
        )
    return view


def generate(model: nn.Module, **keywords: Any) -> Any:
    """`generate`, which calls the innermost model directly and so misses its wrappers' hooks."""
    outer = without_ddp(model)
    if outer is unwrap(model) or not is_unit(outer) or "generate" in vars(outer):
        return outer.generate(**keywords)
    from torch.distributed.fsdp import register_fsdp_forward_method

    vars(outer)[_GENERATE] = outer.generate
    try:
        register_fsdp_forward_method(outer, _GENERATE)
        return getattr(outer, _GENERATE)(**keywords)
    finally:
        del vars(outer)[_GENERATE]


def on_any_rank(mine: bool, device: torch.device) -> bool:
    """Whether any rank of the default group passes true. All must call this together."""
    count = torch.tensor(float(mine), device=device)
    torch.distributed.all_reduce(count)
    return bool(count)
