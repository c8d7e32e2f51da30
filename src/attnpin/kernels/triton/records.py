"""What the attention kernels are given. Fields hold tensors on the host, pointers in a kernel."""

from typing import Any, NamedTuple


class Rows(NamedTuple):
    """q, k, v, the output or a gradient, with its strides. The last dimension is contiguous."""

    data: Any
    batch: Any  # from page to page if paged; 0 if packed
    token: Any
    head: Any


class Table(NamedTuple):
    """A mask or a bias, with its strides: 0 where it broadcasts."""

    data: Any
    batch: Any
    head: Any
    query: Any
    key: Any


class Terms(NamedTuple):
    """What turns a dot product into a score. Absent tensors are None."""

    scale: Any
    scale_log2: Any  # scale * log2(e)
    scale_over_softcap: Any
    softcap: Any
    slopes_BH: Any
    mask: Table
    bias: Table


class Index(NamedTuple):
    """What `index.prepare` works out on the device. Absent tensors are None."""

    spans: Any  # [B, SPAN_FIELDS]
    lookup: Any  # [B, lookup_width]: the slot of each real key, or the sequence's pages
    live: Any  # [1], if packed: the number of sequences, less the empty ones at the end


class Parts(NamedTuple):
    """The softmaxes that a split launch leaves to be merged, with R rows in the order of lse's."""

    counts_R: Any  # how many of its P slots each row has filled
    tops_RP: Any
    totals_RP: Any
    outs_RPE: Any


class Sizes(NamedTuple):
    batch: Any
    queries: Any  # Q, or T if packed
    keys: Any
    kv_heads: Any
    group: Any  # query heads per key/value head
    left: Any  # how far a query sees; FAR if unlimited
    right: Any
    lookup_width: Any
    tiles: Any  # per sequence and key/value head; if packed, per head and without the spare
    spare_tiles: Any  # if packed: what each sequence gets beyond its share by length


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    head_dim: int
    value_dim: int
    head_block: int  # the next power of two
    value_block: int
    query_tile: int
    key_tile: int
    segment: int  # `SEGMENT`, or 0 where no row can see more keys than that
    packed: bool
    page_size: int  # 0 unless paged
    padded: bool  # keys are reached through the lookup
    padded_queries: bool  # so are queries, since those in padded slots see nothing
    windowed: bool  # some query's first visible key may not be its sequence's first
    staggered: bool  # see `geometry.query_tile`
    masked: bool  # every tile is treated as an edge
    softcap: bool
    plain: bool  # a score is a positive multiple of the dot product, and is kept in base 2


FAR = 2**30
# The keys that share one running softmax; see `forward.attend`. Part of the numerics, and a
# multiple of every key tile.
SEGMENT = 1024
