"""The arguments of one attention call, checked and put in one form.

Shape legend, used in names throughout: B batch, Q queries, K key slots, T packed tokens,
H query heads, G key/value heads, D head dimension, E value dimension.
"""

from typing import Literal, NamedTuple

from torch import Tensor

Layout = Literal["dense", "padded", "cached", "packed", "paged"]

UNLIMITED = -1
NO_WINDOW = (UNLIMITED, UNLIMITED)


class Call(NamedTuple):
    """What a backend runs. Shapes, dtypes and devices are checked; index values may not be.

    Query i has slot `i + (length - Q)`, where length is its sequence's `kv_lens`, or all its
    slots. Its position is the number of real keys before that slot, or the slot itself if that
    is negative. Key positions count real keys likewise.
    """

    q: Tensor  # [B, Q, H, D] or [T, H, D]
    k: Tensor  # [B, K, G, D], [T, G, D] or [pages, page_size, G, D]
    v: Tensor  # as k, with E last
    scale: float
    causal: bool = False
    window: tuple[int, int] = NO_WINDOW  # inclusive
    softcap: float = 0.0  # 0 is none
    sinks: Tensor | None = None  # [H], any float dtype
    alibi_slopes: Tensor | None = None  # [H] or [B, H], any float dtype
    # Four dimensions, each 1 or its size in [B, H, Q, K]. Never with packed queries. With pages,
    # K counts a sequence's slots: max_pages * page_size.
    mask: Tensor | None = None  # bool
    bias: Tensor | None = None  # any float dtype; -inf hides a key
    dropout_p: float = 0.0
    key_mask: Tensor | None = None  # [B, K] bool; never packed or paged
    kv_lens: Tensor | None = None  # [B]; with packed queries only if paged
    block_table: Tensor | None = None  # [B, max_pages]; entries past kv_lens are never read
    cu_seqlens_q: Tensor | None = None  # [B + 1], from 0; later rows see no key
    cu_seqlens_k: Tensor | None = None  # [B + 1]; set exactly when the layout is "packed"
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    return_lse: bool = False

    @property
    def layout(self) -> Layout:
        """A "padded" call may also have `kv_lens`, and a "paged" one `cu_seqlens_q`."""
        if self.block_table is not None:
            return "paged"
        if self.cu_seqlens_q is not None:
            return "packed"
        if self.key_mask is not None:
            return "padded"
        return "dense" if self.kv_lens is None else "cached"

    @property
    def reach(self) -> tuple[int, int]:
        """How far a query sees to its left and right, with `causal` folded in."""
        return (self.window[0], 0) if self.causal else self.window

    @property
    def positional(self) -> bool:
        """Whether a query's position matters. If so, one whose slot is padding sees no key."""
        return self.reach != NO_WINDOW or self.alibi_slopes is not None
