"""The tiles of matrix products. No choice among them changes a bit.

A tensor core adds a row's products in fixed blocks along K, whatever the tile's shape, and
whichever operand is on its left. Every depth here is a whole number of those blocks.
"""

from functools import lru_cache
from typing import Literal, NamedTuple

import torch

from attnpin.kernels.triton import launch, tuned
from attnpin.kernels.triton.launch import Gpu, ceil_div, power_of_two
from attnpin.kernels.triton.tiles import Family, family

FEWEST_ROWS, MOST_ROWS, MOST_GROUPED_ROWS = 16, 8192, 65536


class ProductTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    # b takes the instruction's long side, so that a few rows don't pay for 64.
    swapped: bool = False
    # One program for each multiprocessor, and tensor descriptors, if the operands allow those.
    persistent: bool = False

    def __str__(self) -> str:
        kind = " swapped" * self.swapped + " persistent" * self.persistent
        return f"{self.rows}x{self.columns}x{self.depth} w{self.warps} s{self.stages}{kind}"

    def covering(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)

    def divides(self, depth: int) -> bool:
        """A product of no terms still takes one step, which is then partial."""
        return depth > 0 and depth % self.depth == 0


class Product(NamedTuple):
    """Rows of K numbers, times matrices of K by N, which "outer" has as its result instead."""

    form: Literal["linear", "batched", "grouped", "outer"]
    dtype: torch.dtype
    matrices: int
    M: int  # over all the groups, but of one matrix in a batch
    K: int
    N: int
    b_NK: bool = False  # b lies in memory as a linear layer's weight does

    def __str__(self) -> str:
        """The same for all that share a tuned tile."""
        most = MOST_ROWS if self.matrices == 1 else MOST_GROUPED_ROWS
        rows = min(max(power_of_two(self.M), FEWEST_ROWS), most)
        count = f"{self.matrices} x " * (self.form != "linear")
        shape = f"{count}{self.K} to {self.N}{' NK' if self.b_NK else ' KN'}"
        return f"{self.form} {tuned.dtype_name(self.dtype)} {shape}, {rows} rows"

    def results(self) -> tuple[int, int]:
        """How many results of N columns there are, and their height if rows are spread evenly."""
        if self.form == "grouped":
            busy = max(min(self.matrices, self.M), 1)
            return busy, ceil_div(self.M, busy)
        return self.matrices, self.K if self.form == "outer" else self.M


class Table(NamedTuple):
    """A GPU's defaults all use one kind of instruction. The others need `attnpin tune`, which
    first compares their sums with the defaults' on the device."""

    defaults: tuple[ProductTile, ...]
    others: tuple[ProductTile, ...]


_WARPGROUPS = Table(
    (
        ProductTile(128, 256, 64, 8, 3, persistent=True),
        ProductTile(128, 128, 64, 8, 4, persistent=True),
        ProductTile(64, 128, 64, 4, 5),
        ProductTile(64, 64, 128, 4, 4),
        ProductTile(64, 32, 128, 4, 5),
        ProductTile(64, 16, 128, 4, 6),
        ProductTile(32, 64, 128, 4, 5, swapped=True),
        ProductTile(16, 64, 128, 4, 6, swapped=True),
    ),
    (
        ProductTile(256, 128, 64, 8, 3, persistent=True),
        ProductTile(128, 128, 64, 4, 5, persistent=True),
        ProductTile(64, 256, 64, 4, 4, persistent=True),
        ProductTile(128, 256, 64, 8, 4),
        ProductTile(128, 128, 64, 8, 3),
        ProductTile(128, 64, 64, 4, 6),
        ProductTile(32, 128, 128, 4, 4, swapped=True),
        ProductTile(16, 128, 128, 4, 3, swapped=True),
        ProductTile(16, 64, 256, 4, 5, swapped=True),
        ProductTile(32, 32, 256, 4, 4),
        ProductTile(16, 32, 256, 4, 4),
        ProductTile(16, 16, 256, 2, 6),
    ),
)
_WARPS = Table(
    (
        ProductTile(128, 256, 32, 8, 4),
        ProductTile(128, 128, 32, 4, 4),
        ProductTile(64, 64, 64, 4, 4),
        ProductTile(32, 32, 128, 4, 4),
        ProductTile(16, 64, 128, 4, 4),
        ProductTile(16, 32, 128, 2, 5),
        ProductTile(16, 16, 256, 2, 5),
    ),
    (
        ProductTile(256, 128, 32, 8, 3),
        ProductTile(128, 128, 64, 8, 3),
        ProductTile(128, 64, 64, 4, 4),
        ProductTile(64, 128, 64, 4, 4),
        ProductTile(64, 32, 128, 4, 4),
        ProductTile(32, 64, 128, 4, 4),
        ProductTile(16, 128, 64, 4, 4),
    ),
)
_HALF: dict[Family, Table] = {
    "hopper": _WARPGROUPS,
    "blackwell": _WARPGROUPS,
    "ampere": _WARPS,
    "small": _WARPS,
}
_FLOAT = Table(
    (ProductTile(64, 128, 16, 8, 3), ProductTile(16, 32, 32, 2, 3)),
    (ProductTile(128, 128, 16, 8, 3), ProductTile(64, 64, 16, 4, 3), ProductTile(32, 32, 32, 4, 3)),
)
# About how many multiply-adds a multiprocessor does while it fetches one number.
_SUMS_PER_LOAD = 128


def table(gpu: Gpu, dtype: torch.dtype) -> Table:
    return _FLOAT if dtype == torch.float32 else _HALF[family(gpu)]


def _cost(gpu: Gpu, product: Product, tile: ProductTile) -> float:
    """Rounds of tiles, times what one tile fetches and multiplies for each step along K."""
    count, height = product.results()
    rounds = ceil_div(count * tile.covering(height, product.N), gpu.processors)
    loads = min(tile.rows, height) + min(tile.columns, product.N)
    return rounds * (loads + tile.rows * tile.columns / _SUMS_PER_LOAD)


@lru_cache(maxsize=4096)
def choices(gpu: Gpu, product: Product) -> tuned.Choices[ProductTile]:
    """The cheapest default, and then every other tile, cheapest first."""
    defaults, others = table(gpu, product.dtype)
    default = min(defaults, key=lambda tile: _cost(gpu, product, tile))
    tiles = [default, *sorted(defaults + others, key=lambda tile: _cost(gpu, product, tile))]
    if product.form in ("batched", "outer"):
        tiles = [tile._replace(persistent=False) for tile in tiles]
    return tuned.Choices.among(str(product), *tiles)


def product_tile(device: torch.device, product: Product) -> ProductTile:
    gpu = launch.gpu(device)
    return choices(gpu, product).chosen(gpu)
