"""Tile sizes, fixed per kind of GPU, dtype and head dimension. Nothing is tuned at run time.

Key tiles of the forward pass, and all tiles of the backward, affect bits: changing one means
raising the numerics version. Prefill and decode share their key tile by construction.
"""

from typing import Literal, NamedTuple

import torch

from attnpin.kernels.triton import launch

# "small" has 99 KB of shared memory per block: compute capabilities 8.6 to 8.9, and 12.
Family = Literal["ampere", "hopper", "blackwell", "small"]
Pass = Literal["prefill", "decode", "query_gradient", "key_gradient"]


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def family(device: torch.device) -> Family:
    major, minor = launch.capability(device)
    if (major, minor) == (8, 0):
        return "ampere"
    if major == 9:
        return "hopper"
    return "blackwell" if major in (10, 11) else "small"


def _passes(
    key_tile: int,
    prefill: tuple[int, int, int],
    decode: tuple[int, int, int],
    query_gradient: tuple[int, int, int, int],
    key_gradient: tuple[int, int, int, int],
) -> dict[Pass, Tile]:
    return {
        "prefill": Tile(prefill[0], key_tile, *prefill[1:]),
        "decode": Tile(decode[0], key_tile, *decode[1:]),
        "query_gradient": Tile(*query_gradient),
        "key_gradient": Tile(*key_gradient),
    }


# By the wider of the head and value blocks. On Hopper and Blackwell a forward tile has at least
# 64 rows: with fewer, Triton picks an older tensor-core instruction, which may round otherwise.
_HALF: dict[Family, dict[int, dict[Pass, Tile]]] = {
    "hopper": {
        64: _passes(64, (128, 4, 3), (64, 4, 4), (128, 64, 8, 3), (64, 128, 8, 3)),
        128: _passes(64, (128, 8, 3), (64, 4, 3), (128, 64, 8, 3), (64, 128, 8, 3)),
        256: _passes(64, (128, 8, 2), (64, 4, 2), (64, 32, 4, 2), (32, 64, 8, 2)),
    },
    "blackwell": {
        64: _passes(64, (128, 4, 3), (64, 4, 3), (128, 64, 8, 2), (64, 128, 8, 2)),
        128: _passes(64, (128, 8, 3), (64, 4, 3), (128, 64, 8, 2), (64, 128, 8, 2)),
        256: _passes(64, (64, 4, 2), (64, 4, 2), (64, 32, 4, 2), (32, 32, 8, 1)),
    },
    "ampere": {
        64: _passes(64, (128, 4, 3), (16, 4, 4), (128, 32, 4, 3), (32, 128, 8, 3)),
        128: _passes(64, (128, 8, 3), (16, 4, 3), (128, 32, 8, 3), (32, 128, 8, 2)),
        256: _passes(32, (64, 4, 2), (16, 4, 3), (64, 32, 8, 2), (32, 32, 8, 2)),
    },
    "small": {
        64: _passes(64, (128, 4, 3), (16, 4, 3), (64, 32, 4, 3), (32, 64, 4, 3)),
        128: _passes(64, (64, 4, 2), (16, 4, 2), (64, 32, 4, 2), (32, 64, 8, 2)),
        256: _passes(32, (64, 4, 1), (16, 4, 2), (32, 32, 4, 1), (16, 32, 8, 1)),
    },
}
# True float32 uses no tensor cores, and needs the same small tiles on every GPU.
_FLOAT: dict[int, dict[Pass, Tile]] = {
    64: _passes(32, (32, 4, 2), (16, 4, 2), (32, 32, 4, 1), (32, 32, 4, 1)),
    128: _passes(32, (32, 8, 2), (16, 4, 2), (32, 16, 8, 1), (16, 32, 8, 1)),
    256: _passes(16, (16, 8, 1), (16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
}
# A staggered tile's rows lie far apart, and each pays for the keys that the others see.
STAGGERED_ROWS = 64


def attention_tiles(device: torch.device, dtype: torch.dtype, block: int) -> dict[Pass, Tile]:
    table = _FLOAT if dtype == torch.float32 else _HALF[family(device)]
    return table[max(block, 64)]


class ProductTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def covering(self, rows: int, columns: int) -> int:
        return launch.ceil_div(rows, self.rows) * launch.ceil_div(columns, self.columns)

    def divides(self, depth: int) -> bool:
        """A product of no terms still takes one step, which is then partial."""
        return depth > 0 and depth % self.depth == 0


# Largest first. All of a GPU's use one kind of instruction, so the choice changes no bits.
_WARPGROUP_PRODUCTS = (
    ProductTile(128, 256, 64, 8, 4),
    ProductTile(128, 128, 64, 8, 4),
    ProductTile(64, 64, 128, 4, 4),
    ProductTile(64, 32, 128, 4, 4),
)
_WARP_PRODUCTS = (
    ProductTile(128, 256, 32, 8, 4),
    ProductTile(128, 128, 32, 4, 4),
    ProductTile(64, 64, 64, 4, 4),
    ProductTile(16, 32, 128, 2, 5),
)
_FLOAT_PRODUCTS = (ProductTile(64, 128, 16, 8, 3), ProductTile(16, 32, 32, 2, 3))
# About as many as a large GPU has multiprocessors.
_ENOUGH_PROGRAMS = 120


def product_tiles(device: torch.device, dtype: torch.dtype) -> tuple[ProductTile, ...]:
    if dtype == torch.float32:
        return _FLOAT_PRODUCTS
    return _WARPGROUP_PRODUCTS if family(device) in ("hopper", "blackwell") else _WARP_PRODUCTS


def product_tile(
    device: torch.device, dtype: torch.dtype, matrices: int, rows: int, columns: int
) -> ProductTile:
    """The largest tile that the result fills, and that keeps the GPU busy."""
    tiles = product_tiles(device, dtype)
    for tile in tiles[:-1]:
        filled = 2 * max(rows, tiles[-1].rows) > tile.rows and 2 * columns > tile.columns
        if filled and matrices * tile.covering(rows, columns) >= _ENOUGH_PROGRAMS:
            return tile
    return tiles[-1]
