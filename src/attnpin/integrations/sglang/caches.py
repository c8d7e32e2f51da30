"""The layers' caches, in SGLang's pools. T counts a pass's tokens, and N its sequences."""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from torch import Tensor
from torch.nn.functional import pad

from attnpin.engine.pages import Layer, Pages, Run
from attnpin.engine.step import Step
from attnpin.kernels.context import fixed_indices
from attnpin.records.errors import InvarianceError


class Sizes(NamedTuple):
    attending: int  # layers; at least one, since SGLang counts tokens by their keys
    mixing: int
    width: int  # of one token's keys, or its values, in the widest layer
    conv: int
    recurrent: int


def sizes_of(layers: list[Layer], dtype: torch.dtype) -> Sizes:
    attending = [x[0, 0].nbytes for layer in layers if layer.heads for x in layer.held]
    mixing = [layer.held for layer in layers if not layer.heads]
    return Sizes(
        max(len(attending) // 2, 1),
        len(mixing),
        -(-max(attending, default=16) // dtype.itemsize),
        max((conv[0].numel() for conv, _ in mixing), default=1),
        max((state[0].numel() for _, state in mixing if state is not None), default=1),
    )


class Backend(AttentionBackend):
    """A pass works out its own indices from the batch's tensors, so a graph needs nothing more."""

    def __init__(self, runner: Any) -> None:
        runner.model.connect(runner)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        pass

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def shared_read_ends(self, mode: Any) -> Any:
        """The scheduler must leave the page table alone until the pass is over."""
        return SharedReadEnds.UNKNOWN


class Caches(Pages):
    """Serves the layers as our own cache does, from views of the runner's."""

    def __init__(self, runner: Any, found: list[Layer]) -> None:
        super().__init__(0, 0, torch.device(runner.device), runner.page_size)
        self.requests, self.width = runner.req_to_token_pool, 1
        keyed, mixers = runner.token_to_kv_pool, 0
        for layer in found:
            if layer.heads:
                index = len(self.layers) - mixers
                pools = keyed.get_key_buffer(index), keyed.get_value_buffer(index)
                held = [
                    _view(pool, x[0, 0]).unflatten(0, (-1, self.page))
                    for pool, x in zip(pools, layer.held, strict=True)
                ]
            else:
                states = runner.token_to_kv_pool_allocator.state.pool.mamba_cache
                pools, mixers = (states.conv[0][mixers], states.temporal[mixers]), mixers + 1
                held = [
                    None if x is None else _view(pool, x[0])
                    for pool, x in zip(pools, layer.held, strict=True)
                ]
            self.layers.append(layer._replace(held=held))

    def reach(self, longest: int) -> None:
        """Read this much of the page table. It only grows, since a replay doesn't survive that."""
        self.width = max(self.width, 1 << (longest - 1).bit_length())

    def run(
        self,
        run: Run,
        longest: int,
        ids_T: Tensor,
        positions_T: Tensor,
        places_T: Tensor,
        requests_N: Tensor,
        lengths_N: Tensor,
        counts_N: Tensor | None = None,
    ) -> Tensor:
        """With no `counts_N` it decodes. Rows of padding then come last, and write to place 0."""
        if counts_N is None:
            counts_N = places_T != 0
            lengths_N = lengths_N * counts_N
        starts_NP = self.requests.req_to_token[:, : self.width : self.page][requests_N]
        pages_NP = starts_NP if self.page == 1 else starts_NP // self.page
        boundaries = pad(counts_N.cumsum(0), (1, 0))
        self.step, self.seen = Step(longest, boundaries, lengths_N, pages_NP, places_T), 0
        if self.requests.holds_state_slots:
            self.slots_N = self.requests.get_mamba_indices(requests_N).long()
        with fixed_indices():
            return run(self, ids_T, positions_T)


def _view(pool: Tensor, like: Tensor) -> Tensor:
    """The start of each of the pool's rows. Under autocast, keys take half of a float32 row."""
    rows = pool.view(len(pool), -1).view(like.dtype)
    if rows.shape[1] < like.numel():
        raise InvarianceError(
            "With these adapters or dtypes the model's layers need larger caches than the engine "
            "was started with. Give them at start-up, in model_loader_extra_config['attnpin']."
        )
    return rows[:, : like.numel()].unflatten(1, like.shape)
