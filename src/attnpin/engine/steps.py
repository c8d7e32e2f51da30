"""Prefill and decode on our own cache, which is kept from one call to the next with its graphs.

N counts a pass's sequences.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from attnpin.compat import accelerate
from attnpin.dispatch.api import explain
from attnpin.distributed.fsdp import compute_device
from attnpin.distributed.pins import pin_of
from attnpin.engine import flat
from attnpin.engine.detection import NANS, detect, fixed_tokens
from attnpin.engine.graphs import Graphs, bucket
from attnpin.engine.pages import SPARE, Pages
from attnpin.engine.runner import Runner
from attnpin.invariance.weights import SPLIT_MARK

_TRIAL_SLOTS = 2  # with a page each
# For each pin that has been tested: its models' traits at the time, and what was found.
_tested: WeakKeyDictionary[Any, tuple[Any, str | None]] = WeakKeyDictionary()


class Steps:
    def __init__(self, root: Any, pages: Pages) -> None:
        self.runner, self.pages, self.form = Runner(root), pages, _form(root)
        self.graphs = Graphs(root, pages.device, SPLIT_MARK in vars(root))
        self.rows_on_trial: int | None = None  # of a graph that the next prefill must try
        self.has_prefilled = False  # since the last decoding step

    def prefill(self, slots: list[int], prompts: list[np.ndarray]) -> Tensor:
        """`[N, V]`: the logits that follow each prompt."""
        rows, self.rows_on_trial, self.has_prefilled = self.rows_on_trial, None, True
        if rows is not None:
            needed = sum(-(-len(ids) // self.pages.page) for ids in prompts)
            if needed + _TRIAL_SLOTS <= len(self.pages.free_pages):
                return self._prefill_with_trial(slots, prompts, rows)
            self._prefill_with_trial([], [], rows)  # a cache that grew would end the graphs
        return self.pages.feed(self._last_logits, slots, prompts)

    def decode(self, slots_N: np.ndarray, ids_N: np.ndarray, undisturbed: bool = False) -> Tensor:
        """`[N, V]`, which the next call may overwrite. `undisturbed` is as for `Graphs`."""
        rows = self.graphs.rows_for(len(slots_N), undisturbed and not self.has_prefilled)
        self.has_prefilled = False
        return self._decode(slots_N, ids_N, rows)

    def _prefill_with_trial(self, slots: list[int], prompts: list[np.ndarray], rows: int) -> Tensor:
        """Drop the graphs unless one still gives eager bits: any code may have been patched."""
        ids_T = fixed_tokens(2, self.runner.root.config.get_text_config().vocab_size)
        own = [self.pages.start() for _ in range(_TRIAL_SLOTS)]
        logits_NV = self.pages.feed(self._last_logits, slots + own, [*prompts, ids_T[:1], ids_T])
        is_replayed = rows in self.graphs.recorded
        found_V = self._decode(np.array(own[:1]), ids_T[1:], rows)[0]
        if not (is_replayed and torch.equal(found_V, logits_NV[-1])):
            self.graphs.forget()
        for slot in own:
            self.pages.drop(slot)
        return logits_NV[:-_TRIAL_SLOTS]

    def _decode(self, slots_N: np.ndarray, ids_N: np.ndarray, rows: int) -> Tensor:
        count = len(slots_N)
        padded_N = np.pad(slots_N, (0, rows - count), constant_values=SPARE)
        values = self.pages.extend(padded_N, ids_N, (np.arange(rows) < count).astype(np.int64))
        step = partial(self.pages.follow, self.runner.logits, rows, rows, 1)
        return self.graphs.run(step, rows, [values], self.pages.moves)[:count]

    def _last_logits(self, pages: Pages, ids_T: Tensor, positions_T: Tensor) -> Tensor:
        return self.runner.logits(pages, ids_T, positions_T, pages.step.boundaries[1:] - 1)


@contextmanager
def borrowed(root: Any, slots: int, pages: int, width: int) -> Iterator[Steps]:
    """With room for `width` pages a slot. Begin with a prefill. A call that overlaps another, or
    follows an error, starts anew."""
    slots += _TRIAL_SLOTS
    pin: Any = pin_of(root)
    steps, device = pin.kept.pop(root, None), compute_device(root)
    if steps is None or steps.form != _form(root) or len(steps.pages.free_slots) < slots:
        steps = Steps(root, Pages(bucket(slots), pages, device))
    steps.pages.make_room(pages)
    steps.pages.widen(width)
    steps.rows_on_trial = steps.graphs.on_trial()
    yield steps
    if steps.pages.bytes <= _most_kept(device) and pin == pin_of(root):
        pin.kept[root] = steps


def _most_kept(device: torch.device) -> int:
    """Training would miss a larger cache, whose call was long enough to pay for its graphs."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 8
    return 2**30


def _form(root: nn.Module) -> Any:
    """What the cache's shapes and dtypes follow from."""
    device = compute_device(root).type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    weights = [(x.shape, x.dtype, x.device) for x in root.parameters()]
    return autocast, torch.is_inference_mode_enabled(), weights


def objection(model: nn.Module, root: Any) -> str | None:
    """Why `Steps` can't serve this model. The first time, that takes four short passes."""
    if (found := flat.objection(model)) is not None:
        return found
    traits, config = flat.all_traits(root), root.config.get_text_config()
    if any(each.has_indexer for each in traits) or getattr(config, "attention_chunk_size", None):
        return "its attention is sparse, or in chunks"
    if any(map(accelerate.is_placed, root.modules())):
        return "accelerate moves its weights or inputs"
    pin: Any = pin_of(root)
    q = torch.zeros(1, 1, 1, 64, dtype=root.dtype, device=compute_device(root))
    if explain(q, q, q, policy=pin.policy).backend not in ("native", "triton"):
        return "its backend doesn't take pages of any size"
    if pin not in _tested or _tested[pin][0] != traits or _tested[pin][1] == NANS:
        runner = Runner(root)
        _tested[pin] = traits, detect(runner, runner.logits).objection
    return _tested[pin][1] and f"it {_tested[pin][1]}"
