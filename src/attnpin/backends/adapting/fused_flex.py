"""Call FlexAttention so that it is fused: compiled here, or marked for whoever is compiling."""

import functools
import itertools
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.traceback import annotate

from attnpin.backends.adapting.adapter import Result
from attnpin.backends.adapting.blocks import BLOCK, SINK
from attnpin.backends.adapting.tables import look_up
from attnpin.compat.dynamo import constant, current_trace, inductor_default, mark_dynamic
from attnpin.records.errors import BackendError

INVARIANT_TILE = 16


class Settings(NamedTuple):
    """What a kernel is compiled for, besides its tensors."""

    scale: float
    softcap: float
    lse: bool
    autotune: bool
    invariant: bool


# By name: q, k and v as [B, H, S, D]; `BlockMask`'s tensors; and tables of the spans [B, S] and of
# any slopes [B, H, Q], sinks [H], mask and bias [B, H, Q, K].
Tensors = dict[str, Tensor]


def inductor_configs(autotune: bool) -> dict[str, Any]:
    """Both choose between kernels by timing them, so two runs may get different bits."""
    return {"max_autotune": autotune, "coordinate_descent_tuning": autotune}


_AUTOTUNED_OUTSIDE = (
    "flex must be deterministic here, but torch.compile was asked to autotune, which picks kernels "
    "by timing. Compile without max-autotune and coordinate descent, or flex breaks the graph."
)


def run_fused(tensors: Tensors, settings: Settings, deterministic: bool) -> Result:
    # Not `is_compiling`, which also holds for a self-test run while its caller is being traced.
    if not (torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()):
        # After a graph break, Dynamo would otherwise try to trace the helpers one by one.
        return torch.compiler.disable(_compile_and_run)(tensors, settings)
    if _check_outer_compiler(deterministic):
        raise BackendError(_AUTOTUNED_OUTSIDE)
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    # The kernel is built for these two numbers, so they can't stay symbolic.
    scale, softcap = guard_scalar(settings.scale), guard_scalar(settings.softcap)
    return _flex(tensors, settings._replace(scale=float(scale), softcap=float(softcap)))


def _compile_and_run(tensors: Tensors, settings: Settings) -> Result:
    tensors = {name: _with_free_lengths(name, x) for name, x in tensors.items()}
    kinds = tuple((name, *_kind(name, x)) for name, x in tensors.items())
    modes = (
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_num_threads(),
    )
    return _compiled(settings, (*kinds, *modes))(tensors, settings)


def _flex(tensors: Tensors, settings: Settings) -> Result:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

    if not (torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()):
        raise BackendError(
            "flex is fused only by torch.compile, which is switched off here (TORCHDYNAMO_DISABLE, "
            "an eager stance or a dispatch mode). Switch it on, or choose another backend."
        )
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    block_mask = BlockMask(
        seq_lengths=(q.shape[2], k.shape[2]),
        BLOCK_SIZE=(BLOCK, BLOCK),
        mask_mod=_mask_mod(tensors),
        **{name: tensors.get(name) for name in _BLOCK_LISTS},  # type: ignore[arg-type]
    )
    marking = {
        "inductor_configs": inductor_configs(settings.autotune),
        # Regions with one name may be merged, and then share the first one's options.
        "inductor_region": "attnpin_autotuned" if settings.autotune else "attnpin_fixed",
    }
    with annotate({"compile_with_inductor": marking}):
        out, aux = flex_attention(
            *(q, k, v),
            score_mod=_score_mod(tensors, settings.softcap),
            block_mask=block_mask,
            scale=settings.scale,
            enable_gqa=True,
            kernel_options=kernel_options(q.dtype, settings.invariant),
            return_aux=AuxRequest(lse=settings.lse),
        )
    return out, aux.lse


_BLOCK_LISTS = tuple(
    f"{kind}{side}_{part}"
    for kind, side, part in itertools.product(("", "full_"), ("kv", "q"), ("num_blocks", "indices"))
)


def kernel_options(dtype: torch.dtype, invariant: bool) -> Any:
    options: dict[str, Any] = {}
    if dtype == torch.float32:
        options["FLOAT32_PRECISION"] = "'ieee'"  # whatever the process says about TF32
    if invariant:
        # "TRITON" keeps short queries away from the decoding kernel, which splits the keys.
        options.update(BACKEND="TRITON", fwd_BLOCK_M=INVARIANT_TILE, fwd_BLOCK_N=INVARIANT_TILE)
    return options


def _mask_mod(tensors: Tensors) -> Callable[..., Tensor]:
    def visible(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        position = look_up(tensors, "key_position", b, k)
        first, last = look_up(tensors, "first", b, q), look_up(tensors, "last", b, q)
        seen = (position >= first) & (position <= last)
        if "mask" in tensors:
            seen = seen & look_up(tensors, "mask", b, h, q, k)
        return seen | (position == SINK) if "sinks" in tensors else seen

    return visible


def _score_mod(tensors: Tensors, softcap: float) -> Callable[..., Tensor]:
    def modified(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        if softcap:
            score = softcap * torch.tanh(score / softcap)
        if "slopes" in tensors:
            query = look_up(tensors, "query_position", b, q)
            distance = (query - look_up(tensors, "key_position", b, k)).abs()
            score = score - look_up(tensors, "slopes", b, h, q) * distance
        if "bias" in tensors:
            score = score + look_up(tensors, "bias", b, h, q, k)
        if "sinks" in tensors:
            is_sink = look_up(tensors, "key_position", b, k) == SINK
            score = torch.where(is_sink, look_up(tensors, "sinks", h), score)
        return score

    return modified


def _free_dimensions(name: str, x: Tensor) -> tuple[int, ...]:
    """Those that follow the batch size and lengths, rather than count heads or features."""
    if name in ("q", "k", "v"):
        return 0, 2
    if x.ndim <= 2:
        return (0, 1) if x.ndim == 2 else ()
    return 0, *range(2, x.ndim)


def _with_free_lengths(name: str, x: Tensor) -> Tensor:
    """An alias of `x` whose lengths won't be compiled in. The mark isn't left on `x` itself."""
    x = x.flatten().view(x.shape)  # which also settles the strides of dimensions of size 1
    x = x if x.requires_grad else x.detach()
    free = _free_dimensions(name, x)
    for dimension, size in enumerate(x.shape):
        if size > 1 and dimension in free:
            mark_dynamic(x, dimension)
    return x


def _kind(name: str, x: Tensor) -> tuple[Any, ...]:
    """What Dynamo would tell two tensors apart by."""
    free = _free_dimensions(name, x)
    sizes = tuple(min(size, 2) if i in free else size for i, size in enumerate(x.shape))
    return x.dtype, x.device, x.requires_grad, x.is_inference(), sizes


_SERIAL_NUMBERS = itertools.count()


@functools.cache
def _compiled(settings: Settings, kinds: tuple[Any, ...]) -> Callable[..., Result]:
    """One compiled copy of `_flex` for each kind of call.

    Dynamo counts recompilations per code object, and gives up at eight. With a copy each, the
    kinds don't use up each other's allowance, and `fullgraph` makes running out an error.
    """
    name = f"flex_{next(_SERIAL_NUMBERS)}"
    copy = types.FunctionType(_flex.__code__.replace(co_name=name), _flex.__globals__, name)
    return torch.compile(copy, fullgraph=True, options=inductor_configs(settings.autotune))


@constant
def _check_outer_compiler(deterministic: bool) -> bool:
    """Warn if whoever is tracing us won't fuse flex. True if they'd autotune it and mustn't."""
    trace = current_trace()
    if trace is None:
        return False
    name = trace.compiler
    if name in ("eager", "aot_eager"):
        warnings.warn(
            f"torch.compile's {name!r} backend runs flex unfused, holding every score in memory. "
            "Use Inductor, for the whole graph or through regional_inductor.",
            stacklevel=1,
        )
    if name != "inductor" or not deterministic:
        return False
    asked = trace.inductor_options
    autotunes = any(asked.get(name, inductor_default(name)) for name in inductor_configs(True))
    if autotunes:  # without fullgraph, Dynamo swallows the error and runs that part eagerly
        warnings.warn(_AUTOTUNED_OUTSIDE, stacklevel=1)
    return autotunes
