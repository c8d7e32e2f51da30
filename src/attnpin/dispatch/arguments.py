"""Check a call's types, shapes, dtypes and devices, and put its arguments in one form.

This runs on every call and under Dynamo: an argument left at its default costs one comparison.
"""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from attnpin.records.call import UNLIMITED, Call

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDICES = (torch.int32, torch.int64)
# Wider than any sequence, and small enough that kernels can add it to a 32-bit position.
WIDEST_WINDOW = 2**30

_NO_WINDOW = (UNLIMITED, UNLIMITED)
_TRANSPOSE = (
    "Inputs are [batch, tokens, heads, dim]; if yours put heads before tokens, "
    "pass x.transpose(1, 2)."
)


def checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    window_size: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    key_mask: Tensor | None = None,
    kv_lens: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    return_lse: bool = False,
) -> Call:
    """`attention`'s arguments as a `Call`, with q, k and v cast as autocast asks."""
    q, k, v = _operands(q, k, v)
    packed, paged = cu_seqlens_q is not None, block_table is not None
    q_shape, k_shape = q.shape, k.shape
    _check_shapes(q_shape, k_shape, v.shape, packed, paged)

    batch = q_shape[0]
    if packed or paged:
        _check_layout_is_one(packed, paged, key_mask, kv_lens, cu_seqlens_k, mask, bias)
    if cu_seqlens_q is not None:
        batch = _sequences(cu_seqlens_q, cu_seqlens_k, q)
        if cu_seqlens_k is None and not paged:
            cu_seqlens_k = cu_seqlens_q
            max_seqlen_k = max_seqlen_q if max_seqlen_k is None else max_seqlen_k
    elif cu_seqlens_k is not None or max_seqlen_q is not None or max_seqlen_k is not None:
        _refuse_without_boundaries(cu_seqlens_k, max_seqlen_q, max_seqlen_k, paged)

    slots = k_shape[1]
    if kv_lens is not None:
        _check_index("kv_lens", kv_lens, q, 1, batch, "[batch]")
    if block_table is not None:
        _check_index("block_table", block_table, q, 2, batch, "[batch, max_pages]")
        _check_no_gradients(q=q, k=k, v=v, sinks=sinks, alibi_slopes=alibi_slopes, bias=bias)
        slots = slots * block_table.shape[1]

    heads = q_shape[-2]
    return Call(
        q,
        k,
        v,
        q_shape[-1] ** -0.5 if scale is None else _number("scale", scale),
        causal if causal is True or causal is False else _flag("causal", causal),
        _NO_WINDOW if window_size is None else _window(window_size),
        0.0 if softcap is None else _softcap(softcap),
        None if sinks is None else _sinks(sinks, q, heads),
        None if alibi_slopes is None else _slopes(alibi_slopes, q, batch, heads),
        None if mask is None else _mask(mask, q, slots),
        None if bias is None else _bias(bias, q, slots),
        0.0 if type(dropout_p) is float and dropout_p == 0.0 else _dropout(dropout_p),
        None if key_mask is None else _key_mask(key_mask, q, batch, slots),
        kv_lens,
        block_table,
        cu_seqlens_q,
        cu_seqlens_k,
        None if max_seqlen_q is None else _bound("max_seqlen_q", max_seqlen_q),
        None if max_seqlen_k is None else _bound("max_seqlen_k", max_seqlen_k),
        False if return_lse is False else _flag("return_lse", return_lse),
    )


def autocasting(q: Tensor) -> bool:
    if q.is_cpu:  # several times cheaper than reading the device's type
        return torch.is_autocast_enabled("cpu")
    return not q.is_meta and torch.is_autocast_enabled(q.device.type)


def _operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        kinds = ", ".join([type(x).__name__ for x in (q, k, v)])
        raise TypeError(f"q, k and v must be tensors, but are {kinds}.")
    on_cpu = q.is_cpu and k.is_cpu and v.is_cpu
    if not on_cpu and not q.device == k.device == v.device:
        raise ValueError(
            f"q is on {q.device}, k on {k.device} and v on {v.device}. Move them to one device."
        )
    if torch.is_autocast_enabled("cpu") if on_cpu else autocasting(q):
        low = torch.get_autocast_dtype(q.device.type)
        q, k, v = [x.to(low) if x.dtype in FLOATS[:3] else x for x in (q, k, v)]
    dtype = q.dtype
    if k.dtype != dtype or v.dtype != dtype:
        raise TypeError(
            f"q is {dtype}, k is {k.dtype} and v is {v.dtype}; they must share one dtype. "
            "Cast them with .to(), or call under torch.autocast."
        )
    if dtype not in FLOATS:
        raise TypeError(
            f"q, k and v are {dtype}. Cast them to float32, bfloat16, float16 or float64."
        )
    return q, k, v


def _check_shapes(q: torch.Size, k: torch.Size, v: torch.Size, packed: bool, paged: bool) -> None:
    if len(q) != (3 if packed else 4) or len(k) != (3 if packed and not paged else 4):
        raise ValueError(f"q has shape {list(q)} and k {list(k)}. {_wanted_shapes(packed, paged)}")
    if len(k) != len(v) or k[0] != v[0] or k[1] != v[1] or k[-2] != v[-2]:
        raise ValueError(
            f"k has shape {list(k)} and v {list(v)}; they must agree in all but the last dimension."
        )
    if q[-1] != k[-1]:
        raise ValueError(f"q has head dimension {q[-1]} and k has {k[-1]}; they must be equal.")
    if q[-1] == 0 or v[-1] == 0 or q[-2] == 0 or k[-2] == 0:
        raise ValueError(
            f"q has shape {list(q)} and v {list(v)}; heads and head dimensions must be at least 1."
        )
    if q[-2] % k[-2]:
        raise ValueError(
            f"q has {q[-2]} heads and k has {k[-2]}, so they can't be grouped evenly. {_TRANSPOSE}"
        )
    if paged and k[1] == 0:
        raise ValueError(f"k has shape {list(k)}; with block_table, pages need at least one slot.")
    if not packed and not paged and q[0] != k[0]:
        raise ValueError(
            f"q has batch size {q[0]} and k has {k[0]}; they must be equal. "
            "Use expand() to share keys, or block_table if k holds pages."
        )


def _wanted_shapes(packed: bool, paged: bool) -> str:
    if paged:
        queries = "[tokens, heads, dim]" if packed else "[batch, tokens, heads, dim]"
        return f"With block_table, q must be {queries} and k [pages, page_size, heads, dim]."
    if packed:
        return "With cu_seqlens_q, both must be [tokens, heads, dim]: pass x.flatten(0, 1)."
    return "Both must be [batch, tokens, heads, dim], or [tokens, heads, dim] with cu_seqlens_q."


def _check_layout_is_one(
    packed: bool, paged: bool, key_mask: Any, kv_lens: Any, cu_seqlens_k: Any, mask: Any, bias: Any
) -> None:
    if key_mask is not None:
        raise ValueError(
            f"key_mask can't go with {'block_table' if paged else 'cu_seqlens_q'}, "
            "whose sequences hold no padding. Leave one of them out."
        )
    if packed and (mask is not None or bias is not None):
        raise ValueError(
            f"{'bias' if mask is None else 'mask'} is [batch, heads, queries, keys], so it can't "
            "go with cu_seqlens_q. Use a padded batch with key_mask instead."
        )
    if paged and kv_lens is None:
        raise ValueError("block_table needs kv_lens, the number of slots each sequence has in use.")
    if paged and cu_seqlens_k is not None:
        raise ValueError("cu_seqlens_k can't go with block_table: kv_lens gives the key lengths.")
    if not paged and kv_lens is not None:
        raise ValueError(
            "kv_lens can't go with cu_seqlens_q unless there is a block_table. "
            "Give packed keys' lengths as cu_seqlens_k."
        )


def _refuse_without_boundaries(cu_seqlens_k: Any, max_q: Any, max_k: Any, paged: bool) -> None:
    if cu_seqlens_k is not None:
        name = "cu_seqlens_k"
    elif max_q is not None:
        name = "max_seqlen_q"
    elif not paged:
        name = "max_seqlen_k"
    else:
        return
    raise ValueError(f"{name} describes packed input. Pass cu_seqlens_q too, or leave {name} out.")


def _sequences(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None, q: Tensor) -> int:
    _check_index("cu_seqlens_q", cu_seqlens_q, q, 1, None, "[sequences + 1]")
    boundaries = cu_seqlens_q.shape[0]
    if boundaries == 0:
        raise ValueError("cu_seqlens_q is empty. It starts with 0, even if there is no sequence.")
    if cu_seqlens_k is not None:
        _check_index("cu_seqlens_k", cu_seqlens_k, q, 1, boundaries, "as long as cu_seqlens_q")
    return boundaries - 1


def _check_tensor(name: str, x: Any, q: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is of type {type(x).__name__}; pass torch.tensor({name}).")
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device} and q on {q.device}. Pass {name}.to(q.device).")


def _check_index(name: str, x: Tensor, q: Tensor, ndim: int, rows: int | None, form: str) -> None:
    _check_tensor(name, x, q)
    if x.dtype not in INDICES:
        raise TypeError(f"{name} is {x.dtype}; it must be int32 or int64. Pass {name}.int().")
    shape = x.shape
    if len(shape) != ndim or (rows is not None and shape[0] != rows):
        size = "" if rows is None else f", with first dimension {rows}"
        raise ValueError(f"{name} has shape {list(shape)}; it must be {form}{size}.")


def _check_float(name: str, x: Tensor, q: Tensor, remedy: str) -> None:
    _check_tensor(name, x, q)
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} is {x.dtype}; it must be floating point. {remedy}")


def _check_no_gradients(**tensors: Tensor | None) -> None:
    if not torch.is_grad_enabled():
        return
    for name, x in tensors.items():
        if isinstance(x, Tensor) and x.requires_grad:
            raise ValueError(
                f"{name} requires a gradient, but paged attention (block_table) has none. "
                "Call under torch.no_grad(), or train on packed or padded keys."
            )


def _sinks(sinks: Tensor, q: Tensor, heads: int) -> Tensor:
    _check_float("sinks", sinks, q, "Pass sinks.float().")
    if sinks.shape != (heads,):
        raise ValueError(
            f"sinks has shape {list(sinks.shape)}; it must be [{heads}], one for each query head."
        )
    return sinks


def _slopes(slopes: Tensor, q: Tensor, batch: int, heads: int) -> Tensor:
    _check_float("alibi_slopes", slopes, q, "Pass alibi_slopes.float().")
    if slopes.shape != ((heads,) if slopes.ndim == 1 else (batch, heads)):
        raise ValueError(
            f"alibi_slopes has shape {list(slopes.shape)}; it must be [heads] or [batch, heads], "
            f"here [{heads}] or [{batch}, {heads}]."
        )
    return slopes


def _mask(mask: Tensor, q: Tensor, slots: int) -> Tensor:
    _check_tensor("mask", mask, q)
    if mask.dtype != torch.bool:
        raise TypeError(
            f"mask is {mask.dtype}; it must be boolean, true where a key is visible. Pass an "
            "additive float mask as bias, and a [batch, keys] padding mask as key_mask."
        )
    return _over_scores("mask", mask, q, slots)


def _bias(bias: Tensor, q: Tensor, slots: int) -> Tensor:
    _check_float("bias", bias, q, "Pass a boolean tensor as mask.")
    return _over_scores("bias", bias, q, slots)


def _over_scores(name: str, x: Tensor, q: Tensor, slots: int) -> Tensor:
    full = [q.shape[0], q.shape[2], q.shape[1], slots]
    shape = [1] * (4 - x.ndim) + list(x.shape)
    if x.ndim > 4 or any(shape[i] != full[i] and shape[i] != 1 for i in range(4)):
        raise ValueError(
            f"{name} has shape {list(x.shape)}, which doesn't broadcast to [batch, heads, queries, "
            f"keys], here {full}. Pass a [batch, keys] padding mask as key_mask."
        )
    return x if x.ndim == 4 else x[(None,) * (4 - x.ndim)]


def _key_mask(key_mask: Tensor, q: Tensor, batch: int, slots: int) -> Tensor:
    _check_tensor("key_mask", key_mask, q)
    if key_mask.shape != (batch, slots):
        raise ValueError(
            f"key_mask has shape {list(key_mask.shape)}; it must be [batch, keys], "
            f"here [{batch}, {slots}]. Pass any other pattern as mask."
        )
    if key_mask.dtype == torch.bool:
        return key_mask
    if key_mask.is_floating_point() or key_mask.is_complex():
        raise TypeError(
            f"key_mask is {key_mask.dtype}; it must be boolean or integer, true or 1 for a real "
            "key. Pass key_mask != 0, or key_mask == 0 if it is additive."
        )
    return key_mask.bool()


def _is_int(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, (int, torch.SymInt, Integral))


def _int(value: Any) -> Any:
    # int() would fix a symbolic size at its present value.
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def _flag(name: str, value: Any) -> bool:
    is_bool = isinstance(value, (bool, torch.SymBool))
    if not is_bool and (isinstance(value, Tensor) or value not in (False, True)):
        raise TypeError(f"{name} is {value!r}; it must be True or False.")
    # Branching settles a symbolic condition, such as `queries > 1`, where bool() would keep it.
    return True if value else False  # noqa: SIM210


def _number(name: str, value: Any) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, (int, torch.SymFloat, Real)):
            raise TypeError(f"{name} is {value!r}; it must be a Python number.")
        value = float(value)
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} is {value}; it must be finite.")
    return value


def _softcap(value: Any) -> float:
    softcap = _number("softcap", value)
    if softcap < 0:
        raise ValueError(f"softcap is {softcap}; it must be positive, or None or 0 for no cap.")
    return softcap


def _dropout(value: Any) -> float:
    probability = _number("dropout_p", value)
    if not 0 <= probability < 1:
        raise ValueError(f"dropout_p is {probability}; it must be at least 0 and below 1.")
    return probability


def _window(window_size: Any) -> tuple[int, int]:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(
            f"window_size is {window_size!r}; it must be a pair (left, right). "
            "A causal window of W keys, the query's own included, is (W - 1, 0)."
        )
    left, right = window_size
    return _window_side(left, window_size), _window_side(right, window_size)


def _window_side(side: Any, window_size: Any) -> int:
    if side is None:
        return UNLIMITED
    if type(side) is not int:
        if not _is_int(side):
            raise TypeError(f"window_size is {window_size!r}; each side must be an int or None.")
        side = _int(side)
    if side < UNLIMITED:
        raise ValueError(
            f"window_size is {window_size!r}; each side must be 0 or more, or -1 for unlimited."
        )
    return WIDEST_WINDOW if side > WIDEST_WINDOW else side


def _bound(name: str, value: Any) -> int:
    if type(value) is not int and not _is_int(value):
        raise TypeError(
            f"{name} is of type {type(value).__name__}; pass a Python int, or leave it out."
        )
    if value < 0:
        raise ValueError(f"{name} is {value}; a length can't be negative.")
    return _int(value)
