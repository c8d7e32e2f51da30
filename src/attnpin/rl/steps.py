"""Run a pinned model on a flat row of tokens, with `rollout`'s own cache.

N counts a pass's sequences, and T their tokens.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from attnpin.dispatch import recording
from attnpin.dispatch.api import explain
from attnpin.distributed.pins import pin_of
from attnpin.hf.layout import KEYWORD, Layout
from attnpin.invariance.trust import SnapshotWithWeights, hooks_on
from attnpin.kernels import replay
from attnpin.kernels.indices import fixed_indices
from attnpin.rl import flat, precision
from attnpin.rl.inputs import takes, without_router_loss
from attnpin.rl.pages import Pages, Plan

# Recording costs about as much as this many steps save.
_STEPS_TO_PAY_OFF = 6
# A replay goes on running the rows that leave, until they are this many and a quarter of all.
_FEWEST_TO_SHED = 3

# For each pin that has been tested: its models' traits at the time, and what was found.
_tested: WeakKeyDictionary[Any, tuple[Any, str | None]] = WeakKeyDictionary()


class Steps:
    def __init__(self, root: Any, pages: Pages) -> None:
        self.root, self.pages = root, pages
        self.first_position = flat.first_position(root)
        self.keywords = {"use_cache": False, "return_dict": True, **without_router_loss(root)}
        self.may_record = _only_computes(root)
        self.replay: replay.Replay | None = None
        self.rows = 0  # that the replay runs
        self.moves = 0  # the pages' count when it was recorded
        self.values = torch.empty(0)  # of its plan

    def prefill(self, slots: list[int], prompts: list[np.ndarray]) -> Tensor:
        """`[N, V]`: the logits that follow each prompt."""
        counts_N = np.array([len(prompt) for prompt in prompts])
        values = self.pages.extend(np.array(slots), np.concatenate(prompts), counts_N)
        return self._run(self._placed(values), counts_N.sum(), len(slots), counts_N.max(), True)

    def decode(self, slots_N: np.ndarray, ids_N: np.ndarray, steps_left: int) -> Tensor:
        """`[N, V]`, which the next call may overwrite. `steps_left` is the most that can follow."""
        rows = len(slots_N)
        if self.replay is not None and not self._serves(rows):
            self.replay = None
        spare = self.pages.free_slots[: self.rows - rows] if self.replay is not None else []
        counts_N = (np.arange(rows + len(spare)) < rows).astype(np.int64)
        values = self.pages.extend(np.append(slots_N, np.array(spare, np.int64)), ids_N, counts_N)
        if self.replay is not None and self.moves == self.pages.moves:
            self.values.copy_(torch.from_numpy(values))
            return self.replay()[:rows]
        self.replay, self.rows, self.values = None, len(counts_N), self._placed(values)
        run = partial(self._run, self.values, self.rows, self.rows, 1, False)
        if not self.may_record or steps_left < _STEPS_TO_PAY_OFF or recording.OPEN:
            return run()[:rows]
        logits_NV, self.replay = replay.record(run, self.pages.device)
        self.may_record, self.moves = self.replay is not None, self.pages.moves
        self.snapshot = SnapshotWithWeights(self.root)
        return logits_NV[:rows]

    def _serves(self, rows: int) -> bool:
        if not self.snapshot.holds():
            self.may_record = _only_computes(self.root)
            return False
        shed = self.rows - rows
        return 0 <= shed < max(_FEWEST_TO_SHED, self.rows / 4) and not recording.OPEN

    def _placed(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.pages.device)

    @fixed_indices()
    def _run(self, values: Tensor, tokens: int, rows: int, longest: int, prefills: bool) -> Tensor:
        plan = Plan.within(values, tokens, rows)
        self.pages.begin(plan, int(longest), prefills)
        keywords: dict[str, Any] = {**self.keywords, KEYWORD: Layout(engine=self.pages)}
        last_N = plan.cu_seqlens[1:] - 1 if prefills else None
        if prefills and takes(self.root, "logits_to_keep"):
            keywords["logits_to_keep"], last_N = last_N, None
        positions_T = plan.positions_T + self.first_position
        output = self.root(input_ids=plan.ids_T[None], position_ids=positions_T[None], **keywords)
        return output.logits[0] if last_N is None else output.logits[0, last_N]


def objection(model: nn.Module, root: Any) -> str | None:
    """Why `Steps` can't serve this model. The first time, that takes three short passes."""
    if (found := flat.objection(model)) is not None:
        return found
    traits, config = flat.all_traits(root), root.config.get_text_config()
    if any(each.has_indexer for each in traits) or getattr(config, "attention_chunk_size", None):
        return "its attention is sparse, or in chunks"
    if "_attnpin_mesh" in vars(root) or len({p.device for p in root.parameters()}) > 1:
        return "it is split across devices"
    if any(hasattr(module, "_hf_hook") for module in root.modules()):
        return "accelerate moves its weights or inputs"
    pin: Any = pin_of(root)
    q = torch.zeros(1, 1, 1, 64, dtype=root.dtype, device=root.device)
    if explain(q, q, q, policy=pin.policy).backend not in ("native", "triton"):
        return "its backend doesn't take pages of any size"
    if pin not in _tested or _tested[pin][0] != traits:
        _tested[pin] = traits, _self_test(root)
    return _tested[pin][1]


@torch.no_grad()
def _self_test(root: Any) -> str | None:
    """Two sequences, in two passes, must get the logits that a plain pass gives."""
    ids_BS = np.arange(1, 9).reshape(2, 4) * 7919 % root.config.get_text_config().vocab_size
    steps = Steps(root, Pages(2, 2, root.device))
    slots = [steps.pages.start(), steps.pages.start()]
    steps.prefill(slots, [ids_BS[0, :1], ids_BS[1, :3]])
    found_BV = steps.decode(np.array(slots), ids_BS[[0, 1], [1, 3]], 0)
    whole_BSV = root(input_ids=torch.from_numpy(ids_BS).to(root.device), **steps.keywords).logits
    if steps.pages.objection is None and not torch.equal(found_BV, whole_BSV[[0, 1], [1, 3]]):
        return "it mixes tokens or counts positions in a way of its own"
    return steps.pages.objection


def _only_computes(root: nn.Module) -> bool:
    """Whether nothing would miss being called: no hook of FSDP's, for instance."""
    hooks = [hook for module in root.modules() for hook in hooks_on(module)]
    homes = {getattr(hook, "func", hook).__module__ for hook in hooks}
    return homes <= {precision.__name__} and flat.objection(root) is None
