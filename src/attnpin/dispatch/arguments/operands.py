"""q, k and v, and what every other tensor must have in common with them."""

from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_TRANSPOSE = (
    "Inputs are [batch, tokens, heads, dim]; if yours put heads before tokens, "
    "pass x.transpose(1, 2)."
)


def autocasting(q: Tensor) -> bool:
    if q.is_cpu:  # several times cheaper than reading the device's type
        return torch.is_autocast_enabled("cpu")
    return not q.is_meta and torch.is_autocast_enabled(q.device.type)


def checked_operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        kinds = ", ".join([type(x).__name__ for x in (q, k, v)])
        raise TypeError(f"q, k and v must be tensors, but are {kinds}.")
    if q.is_nested or k.is_nested or v.is_nested:
        raise TypeError(
            "q, k or v is a nested tensor. Pass a jagged one packed: its values(), "
            "with its offsets() as cu_seqlens_q or cu_seqlens_k."
        )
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
            "Cast them with .to(), or call under torch.autocast, which casts all but float64."
        )
    if dtype not in FLOATS:
        raise TypeError(
            f"q, k and v are {dtype}. Cast them to float32, bfloat16, float16 or float64."
        )
    return q, k, v


def check_shapes(q: torch.Size, k: torch.Size, v: torch.Size, packed: bool, paged: bool) -> None:
    if len(q) != (3 if packed else 4) or len(k) != (3 if packed and not paged else 4):
        raise ValueError(f"q has shape {list(q)} and k {list(k)}. {_wanted_shapes(packed, paged)}")
    if len(k) != len(v) or k[0] != v[0] or k[1] != v[1] or k[-2] != v[-2]:
        raise ValueError(
            f"k has shape {list(k)} and v {list(v)}; they must agree in all but the last dimension."
        )
    heads, kv_heads, head_dim = q[-2], k[-2], q[-1]
    if head_dim != k[-1]:
        raise ValueError(f"q has head dimension {head_dim} and k has {k[-1]}; they must be equal.")
    if head_dim == 0 or v[-1] == 0 or heads == 0 or kv_heads == 0:
        raise ValueError(
            f"q has shape {list(q)} and v {list(v)}; heads and head dimensions must be at least 1."
        )
    if heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads and k has {kv_heads}, so they can't be grouped evenly. "
            f"{_TRANSPOSE}"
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


def check_is_tensor(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        remedy = f"Pass torch.tensor({name})." if x is not None else "It can't be left out."
        raise TypeError(f"{name} is of type {type(x).__name__}, not a tensor. {remedy}")


def check_tensor(name: str, x: Any, device: torch.device) -> None:
    check_is_tensor(name, x)
    if x.device != device:
        raise ValueError(f"{name} is on {x.device} and q on {device}. Pass {name}.to(q.device).")
