"""Makes the Triton kernels take a given tile."""

from contextlib import contextmanager

import pytest
import torch

from attnpin.kernels.triton import launch, product_tiles, products, tiles, tuned


def product_table(capability, dtype):
    return product_tiles.table(launch.Gpu("any", capability, 1), dtype)


def every_product_tile(capability, dtype):
    defaults, others = product_table(capability, dtype)
    return defaults + others


@contextmanager
def product_tile(tile):
    """For every product, whatever its shape."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "product_tile", lambda *_: tile)
        yield


def attention_tile(device, dtype, block, stage, tile):
    """As a tuned file would choose it, by name."""
    gpu = launch.gpu(torch.device(device))
    choices = tiles.choices(gpu, dtype, block)[stage]
    assert tile in choices.tiles
    return tuned.trying(gpu, {choices.work: tile})
