"""Find what a model's layers need from a cache, and test that they need nothing else."""

from typing import NamedTuple

import numpy as np
import torch

from attnpin.distributed.fsdp import compute_device
from attnpin.engine.pages import Layer, Pages, Run
from attnpin.engine.runner import Runner

NANS = "gives NaNs"
_LARGE_PAGE = 256  # which every backend that has pages takes
# For each pass, the tokens that it gives to each of two sequences.
_PASSES = ({0: slice(0, 3), 1: slice(0, 2)}, {0: slice(3, 4)}, {1: slice(2, 4)})


class Detected(NamedTuple):
    layers: list[Layer]
    objection: str | None  # completes "This model ..."


def fixed_tokens(count: int, vocabulary: int) -> np.ndarray:
    return np.arange(1, count + 1) * 7919 % vocabulary


def scratch_pages(device: torch.device, conv_dtype: torch.dtype) -> Pages:
    """`conv_dtype` is that in which the engine will keep a convolution's inputs."""
    pages = Pages(2, 2, device, _LARGE_PAGE)
    pages.conv_dtype = conv_dtype
    return pages


@torch.no_grad()
def detect(runner: Runner, logits: Run, conv_dtype: torch.dtype = torch.float32) -> Detected:
    """Tokens that are fed a few at a time must get the bits of one plain pass."""
    root, device = runner.root, compute_device(runner.root)
    ids_BS = fixed_tokens(8, root.config.get_text_config().vocab_size).reshape(2, 4)
    whole_BSV = root(input_ids=torch.from_numpy(ids_BS).to(device), **runner.keywords).logits
    pages, same = scratch_pages(device, conv_dtype), []
    slots = [pages.start(), pages.start()]
    for parts in _PASSES:
        runs = [ids_BS[row, part] for row, part in parts.items()]
        found_TV = pages.feed(logits, [slots[row] for row in parts], runs)
        expected_TV = torch.cat([whole_BSV[row, part] for row, part in parts.items()])
        same.append(torch.equal(found_TV.float(), expected_TV.float()))
    if pages.objection is not None or all(same):
        return Detected(pages.layers, pages.objection)
    own_way = "mixes tokens by means that no cache can follow, or counts positions its own way"
    return Detected(pages.layers, NANS if whole_BSV.isnan().any() else own_way)
