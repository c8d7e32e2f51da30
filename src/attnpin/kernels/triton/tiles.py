"""Attention's tile sizes, fixed per kind of GPU, dtype and head dimension.

Key tiles of the forward pass, and all tiles of the backward, affect bits: changing one means
raising the numerics version. Prefill and decode share their key tile by construction. Under a
window that is not invariant, a forward tile's height affects bits too. So `attnpin tune` chooses
only warps and stages.
"""

from functools import cache
from typing import Literal, NamedTuple

import torch

from attnpin.kernels.triton import launch, tuned

# "small" has 99 KB of shared memory per block: compute capabilities 8.6 to 8.9, and 12.
Family = Literal["ampere", "hopper", "blackwell", "small"]
Pass = Literal["prefill", "decode", "query_gradient", "key_gradient"]


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys} w{self.warps} s{self.stages}"


def family(gpu: launch.Gpu) -> Family:
    major, minor = gpu.capability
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
# The shared memory that a tile's operands may fill, which leaves enough for every feature.
_ROOM: dict[Family, int] = {
    "hopper": 192 << 10,
    "blackwell": 160 << 10,
    "ampere": 128 << 10,
    "small": 64 << 10,
}


def _operand_bytes(stage: Pass, tile: Tile, row_bytes: int) -> int:
    """Some rows stay, and each stage of the pipeline holds two tiles of those that pass by."""
    staying, passing = tile[1::-1] if stage == "key_gradient" else tile[:2]
    return row_bytes * (staying * (2 if "gradient" in stage else 1) + 2 * tile.stages * passing)


@cache
def choices(gpu: launch.Gpu, dtype: torch.dtype, block: int) -> dict[Pass, tuned.Choices[Tile]]:
    kind, block = family(gpu), max(block, 64)

    def around(stage: Pass, default: Tile) -> tuned.Choices[Tile]:
        nearby = [
            default._replace(warps=warps, stages=stages)
            for warps in (default.warps, 4 if default.warps == 8 else 8)
            for stages in range(max(default.stages - 1, 1), default.stages + 2)
        ]
        row_bytes = block * dtype.itemsize
        fitting = [x for x in nearby if _operand_bytes(stage, x, row_bytes) <= _ROOM[kind]]
        work = f"attention {tuned.dtype_name(dtype)} heads of {block}, {stage.replace('_', ' ')}"
        return tuned.Choices.among(work, default, *fitting)

    table = _FLOAT if dtype == torch.float32 else _HALF[kind]
    return {stage: around(stage, default) for stage, default in table[block].items()}


def attention_tiles(device: torch.device, dtype: torch.dtype, block: int) -> dict[Pass, Tile]:
    gpu = launch.gpu(device)
    return {stage: among.chosen(gpu) for stage, among in choices(gpu, dtype, block).items()}
