"""Which keys a query sees, worked out once per forward pass and kept in a form linear in length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attnpin.backends.registry import BACKENDS
from attnpin.compat.dynamo import constant
from attnpin.dispatch.environment import Resolved
from attnpin.dispatch.machines import installation
from attnpin.hf.documents import Packing, grouped, one_per_row, whole_rows
from attnpin.hf.layout import LayoutError
from attnpin.hf.overlays import counting_real_tokens
from attnpin.hf.refusals import require
from attnpin.records.errors import InvarianceError
from attnpin.records.names import AUTO, FAMILIES, members

# The options that transformers' mask builders pass. With any other, the pattern isn't guessed.
_OPTIONS = frozenset(
    {"allow_is_causal_skip", "allow_is_bidirectional_skip", "local_size", "use_vmap"}
    | {"config", "dtype", "device"}
)
_ALL = slice(None)
_ALL_REAL = "_attnpin_all_real"
_DROPPED_KEYS = (
    "attention_mask has padding between real tokens, and the sliding cache, which counts "
    "padding, has dropped keys that the window still covers. Pad on the left only, or pass a "
    "cache that keeps every key: DynamicCache()."
)
_OWN_PATTERN = (
    "attention_mask has padding between real tokens, which this model's own attention pattern "
    "would count. Pad on one side."
)


class DenseMaskNeeded(Exception):
    """A model has tried to compute with a `Visibility`."""


class Visibility(NamedTuple):
    """Travels through a model in place of its four-dimensional attention mask."""

    causal: bool
    window: tuple[int, int] | None
    padding: Tensor | None = None  # the caller's mask, over every token so far
    key_mask: Tensor | None = None  # the same over the keys at hand; None if all are real
    used: int | None = None  # how many key slots are in use, if not all and known to the host
    kv_lens: Tensor | None = None  # the same, if known only to the device
    packings: tuple[Packing, Packing] | None = None  # of queries and keys, in place of key_mask
    shape: tuple[int, ...] = ()  # the dense mask's, which a model inside another one asks for
    chunk: int | None = None  # a query sees only the keys in its own run of this many
    lacks_keys: bool = False  # the cache has dropped some that are still in reach

    def beyond_pages(self) -> str | None:
        """What this asks for that a paged cache can't give, since it knows only of windows."""
        if not self.causal:
            return "attends to later tokens"
        for name, default in self._field_defaults.items():
            if name not in ("padding", "shape") and getattr(self, name) is not default:
                return f"limits what a token sees by `{name}`"
        return None

    # With a static cache, `generate` makes the mask early and handles it as a finished one.
    @property
    def ndim(self) -> int:
        return 4

    def contiguous(self) -> "Visibility":
        return self

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 keeps the last queries' rows alone, and queries are aligned from the end."""
        if isinstance(index, int):  # as Dynamo reads the fields
            return getattr(self, self._fields[index])
        whole = isinstance(index, tuple) and len(index) == 4 and self.chunk is None
        rows = index[2] if whole and index[0] == index[1] == index[3] == _ALL else None
        if not isinstance(rows, slice) or rows.stop is not None or rows.step is not None:
            raise DenseMaskNeeded
        return self._replace(packings=None)

    def __radd__(self, scores: Any) -> Any:
        raise DenseMaskNeeded


def nothing_padded(tokens: Tensor) -> Tensor:
    """An all-true mask that says so by its strides, which even a traced function can read."""
    mask_BS = torch.ones((), dtype=torch.bool, device=tokens.device).expand(tokens.shape[:2])
    if not torch.compiler.is_compiling():
        vars(mask_BS)[_ALL_REAL] = True  # or an eager pass would wait for the device to say so
    return mask_BS


def is_all_real(mask_BK: Tensor) -> bool:
    """Whether nothing is padding, as far as can be told without reading a traced tensor."""
    if is_tracing(mask_BK):
        return mask_BK.stride(1) == 0
    return _ALL_REAL in vars(mask_BK) or bool(mask_BK.all())


def has_no_holes(mask_BK: Tensor) -> Tensor:
    """Whether each row's real tokens lie side by side."""
    runs_B = mask_BK[:, 0].long() + (mask_BK[:, 1:] & ~mask_BK[:, :-1]).sum(1)
    return (runs_B <= 1).all()


def visibility(
    policy: Resolved,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Visibility | None = None,
    **options: Any,
) -> Visibility | Tensor:
    """What transformers' `AttentionMaskInterface` calls."""
    if isinstance(attention_mask, Visibility):
        return attention_mask
    if policy.invariant and kv_offset > 0 and attention_mask is not None:
        require(has_no_holes(attention_mask), InvarianceError, _DROPPED_KEYS)
    pattern = _pattern(mask_function, attention_mask, q_length, kv_length, options)
    if pattern is None:
        if attention_mask is not None and (options.get("use_vmap") or "local_size" in options):
            mask_function = _past_holes(mask_function, attention_mask, kv_offset + kv_length)
        options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            **options,
        )
    causal, window, chunk = pattern
    shape = (batch_size, 1, q_length, kv_length)
    if policy.invariant and kv_offset > 0 and causal and window is None and chunk is None:
        # Not refused here: a model whose layers all slide may build such a mask and never use it.
        return Visibility(causal, window, attention_mask, shape=shape, lacks_keys=True)
    if chunk is not None:
        slots_S = torch.arange(q_length, device=options["device"]) + q_offset
        packings = _chunks(chunk, attention_mask, batch_size, slots_S, kv_offset, kv_length)
        return Visibility(
            causal, window, attention_mask, packings=packings, shape=shape, chunk=chunk
        )
    used = kv_lens = key_mask = None
    if causal and isinstance(q_offset, Tensor):
        # A new tensor: the cache will advance its own in place.
        kv_lens = (q_offset + (q_length - kv_offset)).reshape(1).repeat(batch_size)
    elif causal and q_offset + q_length - kv_offset < kv_length:
        used = kv_length = int(q_offset) + q_length - kv_offset
    if attention_mask is not None:
        key_mask = _key_mask(attention_mask, kv_offset, kv_length, tail_unused=causal)
        if kv_lens is not None:  # a shape that grew at each step would recompile
            spare = kv_offset + kv_length - attention_mask.shape[1]
            attention_mask = torch.nn.functional.pad(attention_mask, (0, spare))
    unpadded = None
    if key_mask is not None and kv_lens is None and _unpads(tuple(policy), key_mask.device.type):
        unpadded = _packings(key_mask, q_length, positional=causal or window is not None)
    return Visibility(causal, window, attention_mask, key_mask, used, kv_lens, unpadded, shape)


@constant
def _unpads(fields: tuple[Any, ...], device_type: str) -> bool:
    """Whether the kernel is likely to take no mask. Either answer gives the right result."""
    policy = Resolved(*fields)
    wanted = [name for asked in policy.backends if asked != AUTO for name in members(asked)]
    if policy.backends[0] == AUTO and device_type == "cuda" and not policy.invariant:
        wanted = list(FAMILIES["flash"])
    banned = [name for excluded in policy.exclude for name in members(excluded)]
    usable = (n for n in wanted if n not in banned and not installation(BACKENDS[n]).problem)
    return next(usable, None) in FAMILIES["flash"]


def _packings(real_BK: Tensor, queries: int, positional: bool) -> tuple[Packing, Packing]:
    keys = one_per_row(real_BK)
    if not positional:
        return whole_rows(real_BK.shape[0], queries, real_BK.device), keys
    return keys if queries == real_BK.shape[1] else one_per_row(real_BK[:, -queries:]), keys


def _chunks(
    size: int, mask_BK: Tensor | None, batch: int, slots_S: Tensor, first_key: int, keys: int
) -> tuple[Packing, Packing]:
    """Each chunk as a sequence of its own. `slots_S` are the queries'."""
    total = first_key + keys
    real_BK = (torch.arange(total, device=slots_S.device) <= slots_S[-1]).expand(batch, -1)
    if mask_BK is not None:
        real_BK = real_BK & torch.nn.functional.pad(mask_BK, (0, total - mask_BK.shape[1]))
    per_row = total // size + 1
    rows_B1 = torch.arange(batch, device=slots_S.device)[:, None]
    ids_BK = (real_BK.cumsum(1) - 1).clamp(min=0) // size + rows_B1 * per_row
    return (
        grouped(ids_BK[:, slots_S], real_BK[:, slots_S], batch * per_row, min(size, len(slots_S))),
        grouped(ids_BK[:, first_key:], real_BK[:, first_key:], batch * per_row, min(size, keys)),
    )


def _past_holes(function: Callable[..., Any], mask_BK: Tensor, slots: int) -> Callable[..., Any]:
    """A model's own pattern measures distances in slots, which is right only without holes."""
    whole = has_no_holes(mask_BK)
    if not is_tracing(whole) and not whole:
        ranks_BK = torch.nn.functional.pad(mask_BK, (0, slots - mask_BK.shape[1])).cumsum(1)
        if (counting := counting_real_tokens(function, ranks_BK)) is not None:
            return counting
    require(whole, LayoutError, _OWN_PATTERN)
    return function


def _pattern(
    function: Callable[..., Any],
    mask_BK: Tensor | None,
    q_length: int,
    kv_length: int,
    options: dict[str, Any],
) -> tuple[bool, tuple[int, int] | None, int | None] | None:
    """`causal`, `window_size` and a chunk's size for a mask function, if they can say it."""
    if function is masking_utils.causal_mask_function:
        return True, None, None
    if function is masking_utils.bidirectional_mask_function:
        return False, None, None
    size = options.get("local_size")
    if size is None or any(name not in _OPTIONS for name in options):
        return None
    if options["use_vmap"] or function.__name__ != "and_mask":  # something is laid over it
        return None
    # transformers adds a rule of its own for packed rows, and then forbids skipping the mask.
    skippable = options.get("allow_is_causal_skip") or options.get("allow_is_bidirectional_skip")
    if mask_BK is None and q_length > 1 and not skippable:
        return None
    slides = size == getattr(options["config"], "sliding_window", None)
    if slides == (size == getattr(options["config"], "attention_chunk_size", None)):
        return None
    if "allow_is_bidirectional_skip" in options:
        return (False, (size, size), None) if slides and q_length == kv_length else None
    return (True, (size - 1, 0), None) if slides else (True, None, size)


def _key_mask(mask_BK: Tensor, start: int, length: int, tail_unused: bool) -> Tensor | None:
    whole = start == 0 and length == mask_BK.shape[1]
    held_BK = mask_BK if whole else mask_BK[:, start : start + length]
    missing = length - held_BK.shape[1]
    if (missing == 0 or tail_unused) and is_all_real(held_BK):
        return None
    return torch.nn.functional.pad(held_BK, (0, missing)) if missing else held_BK
