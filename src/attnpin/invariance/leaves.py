"""Modules that one invariant operator replaces whole, at less cost than their own Python."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from attnpin.compat.calls import runs_only_forward
from attnpin.compat.torch import DisableTorchFunction, saved_tensor_hooks
from attnpin.invariance.forwards import Forward, Guard
from attnpin.invariance.mode import InvariantMode
from attnpin.invariance.refusals import dropout_refusal
from attnpin.kernels.primitives import Activation
from attnpin.ops.activations import activation
from attnpin.ops.norms import added_norm, layer_norm, rms_norm
from attnpin.ops.products import linear
from attnpin.records.errors import InvarianceError

_STOCK_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "softplus": functional.softplus,
}


def _weights(module: Any) -> tuple[Tensor, Tensor | None]:
    """Read at every call, because FSDP swaps them. `module.weight` takes ten times as long."""
    held = module._parameters
    if "weight" in held and "bias" in held:
        return held["weight"], held["bias"]
    return module.weight, module.bias


class Leaf(Guard):
    """Stands in for the module only while it is as it was found, and is called as it can be."""

    source = ""  # the forward that it was found to equal
    parameter = ""  # that forward's name for its input
    settings: tuple[tuple[str, Any], ...] = ()  # those that `compute` doesn't read itself

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module, name)
        self.source = _source(module)
        self.parameter = list(inspect.signature(type(module).forward).parameters)[1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not args and self.parameter in kwargs:
            args = (kwargs.pop(self.parameter),)
        if len(args) != 1 or kwargs or (self.settings and self._was_reconfigured()):
            return self.watch(self.original, args, kwargs)
        with DisableTorchFunction():
            if self.kernels is not None:
                return self.on_kernels(self.compute, args[0])
            return self.compute(args[0])

    def compute(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def note_settings(self, *read_at_each_call: str) -> None:
        skipped = ("training", "forward", *read_at_each_call)
        public = [item for item in vars(self.module).items() if not item[0].startswith("_")]
        self.settings = tuple(item for item in public if item[0] not in skipped)

    def is_outdated(self) -> bool:
        return self.is_outermost() and (
            self.source != _source(self.module) or self._was_reconfigured()
        )

    def _was_reconfigured(self) -> bool:
        for key, before in self.settings:
            now = getattr(self.module, key, None)
            if now != before if isinstance(before, (int, float, str)) else now is not before:
                return True
        return False


Kind = TypeVar("Kind", bound=Leaf)


def lone_leaf(module: Any, kind: type[Kind]) -> Kind | None:
    """Its stand-in, if that is of this kind and is all that calling the module would run.

    Never in a checkpoint, which must save the same tensors again, even if a hook has come or gone.
    """
    if saved_tensor_hooks() is not None:
        return None
    leaf = vars(module).get("forward") if isinstance(module, nn.Module) else None
    if type(leaf) is not kind or not runs_only_forward(module):
        return None
    return None if leaf.settings and leaf._was_reconfigured() else leaf


class Projected(NamedTuple):
    """Stands for the input of several linear layers, whose products have been taken together."""

    shape: torch.Size
    products: dict[nn.Module, Tensor]


class Linear(Leaf):
    def compute(self, x: Any) -> Tensor:
        if type(x) is Projected:
            return x.products[self.module]
        held = self.module._parameters
        if "weight" in held and "bias" in held:  # as `_weights` has it, for most of a pass's calls
            return linear(x, held["weight"], held["bias"])  # type: ignore[arg-type]
        return linear(x, *_weights(self.module))


class TransposedLinear(Leaf):
    """GPT-2's `Conv1D`."""

    def compute(self, x: Tensor) -> Tensor:
        weight, bias = _weights(self.module)
        return linear(x, weight.T, bias)


class LayerNorm(Leaf):
    def compute(self, x: Tensor) -> Tensor:
        module: Any = self.module
        return layer_norm(x, *_weights(module), module.eps)


class Dropout(Leaf):
    def compute(self, x: Tensor) -> Tensor:
        module: Any = self.module
        if module.training and module.p > 0:
            raise InvarianceError(f"{self.label} {dropout_refusal(module.p)}")
        return x


class RMSNorm(Leaf):
    eps_name: str
    weight_offset: float  # Gemma multiplies by 1 + weight
    promotes: bool  # a wider weight widens the result

    def compute(self, x: Tensor, addend: Tensor | None = None) -> Any:
        """With an `addend` of x's shape, their sum and its norm."""
        module: Any = self.module
        held, eps = module._parameters, getattr(module, self.eps_name)
        weight = held["weight"] if "weight" in held else module.weight  # noqa: SIM401
        dtype = x.dtype
        if self.promotes and weight.dtype != dtype:
            dtype = torch.promote_types(dtype, weight.dtype)
        if addend is None:
            return rms_norm(x, weight, eps, weight_offset=self.weight_offset, dtype=dtype)
        dtype = torch.promote_types(dtype, addend.dtype)
        return added_norm(x, addend, weight, eps, self.weight_offset, dtype)


class Activate(Leaf):
    kind: Activation

    def compute(self, x: Tensor) -> Tensor:
        return activation(x, self.kind)


def _source(module: nn.Module) -> str:
    forward = type(module).forward
    return f"{forward.__module__}.{forward.__qualname__}"


def forward_for(module: nn.Module, name: str) -> Forward:
    """The stand-in that does what `module` does, or else a guard."""
    guard = Guard(module, name)
    stock = type(module).forward
    overridden = guard.previous is not None and getattr(guard.previous, "__func__", 0) is not stock
    # A probe shows what a forward does for some inputs. That it does so for all of them is taken
    # on trust from these two libraries only; other code stays under a guard.
    if (
        overridden
        or module._modules
        or not stock.__module__.startswith(("torch.", "transformers."))
    ):
        return guard
    if stock is nn.Linear.forward:
        return Linear(module, name)
    if stock.__qualname__ == "Conv1D.forward":
        return TransposedLinear(module, name)
    if stock is nn.LayerNorm.forward and len(module.normalized_shape) == 1:  # type: ignore[arg-type]
        return LayerNorm(module, name)
    if stock is nn.Dropout.forward:
        return Dropout(module, name)
    if module._buffers or len(inspect.signature(stock).parameters) != 2:
        return guard
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        return _as_rms_norm(module, name) or _as_activation(module, name) or guard


def _as_rms_norm(module: nn.Module, name: str) -> Forward | None:
    stored = module._parameters.get("weight")
    found = [key for key in ("variance_epsilon", "eps") if type(vars(module).get(key)) is float]
    if stored is None or stored.ndim != 1 or len(module._parameters) > 1 or len(found) != 1:
        return None
    x = _samples(stored.shape[0])
    weight = x[0, 2].cos() + 0.5
    result, narrow = _probe(module, x, weight), _probe(module, x.bfloat16(), weight)
    normed = x * (x.square().mean(-1, keepdim=True) + vars(module)[found[0]]).rsqrt()
    for offset in (0.0, 1.0):
        if narrow is not None and _agree(result, normed * (weight + offset)):
            forward = RMSNorm(module, name)
            forward.eps_name, forward.weight_offset = found[0], offset
            forward.promotes = narrow.dtype == torch.float32
            forward.note_settings(found[0])
            return forward
    return None


def _as_activation(module: nn.Module, name: str) -> Forward | None:
    if module._parameters or getattr(module, "inplace", False):
        return None
    x = _samples(64)
    result = _probe(module, x, None)
    for kind in get_args(Activation):
        if _agree(result, _STOCK_ACTIVATIONS[kind](x)):
            forward = Activate(module, name)
            forward.kind = kind
            forward.note_settings()
            return forward
    return None


def _samples(width: int) -> Tensor:
    """Rows small enough for an epsilon to show, and large enough for clipping to."""
    scales = torch.tensor([1e-5, 1e-3, 1.0, 4.0, 1e3], dtype=torch.float32)[:, None]
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2, 5, width, generator=generator, dtype=torch.float32) * scales


def _probe(module: nn.Module, x: Tensor, weight: Tensor | None) -> Tensor | None:
    """What a copy of `module` with this weight gives, if it uses only invariant operators."""
    twin = object.__new__(type(module))  # a copy would run the constructor of an FSDP2 unit
    vars(twin).update(vars(module))
    twin._parameters = {} if weight is None else {"weight": nn.Parameter(weight)}
    try:
        with InvariantMode():
            result = type(module).forward(twin, x.clone())
    except Exception:  # whatever it is, it is not a module that takes any tensor of this shape
        return None
    return result if isinstance(result, Tensor) and result.shape == x.shape else None


def _agree(result: Tensor | None, expected: Tensor) -> bool:
    return result is not None and torch.allclose(result.float(), expected, rtol=1e-5, atol=2e-6)
