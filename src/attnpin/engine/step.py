"""One pass over a paged cache, whoever owns it. T counts its tokens, and N its sequences."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from attnpin.dispatch.api import attention, explain
from attnpin.hf.mixers import MixerStates

_TRITON_ALIGNMENT = 16


class Step(NamedTuple):
    """A sequence with no token is padding. A graph that reads these tensors serves any step."""

    longest: int  # of the sequences' new tokens
    boundaries: Tensor  # [N + 1]
    lengths_N: Tensor  # with the new tokens
    pages_NP: Tensor
    places_T: Tensor  # where each token's key goes, counted across all pages; -1 or 0 for padding

    def attend(self, q_THD: Tensor, keys: Tensor, values: Tensor, options: Any) -> Tensor:
        """Over `[pages, slots, heads, dim]`, which hold the new tokens already."""
        return attention(
            q_THD,
            keys,
            values,
            cu_seqlens_q=self.boundaries,
            max_seqlen_q=self.longest,
            kv_lens=self.lengths_N,
            block_table=self.pages_NP,
            **options,
        )

    def mixer_states(self, slots_N: Tensor, conv: Tensor, recurrent: Tensor | None) -> MixerStates:
        resumes_N = self.lengths_N > self.boundaries.diff()
        return MixerStates(self.boundaries, slots_N, resumes_N, conv, recurrent)


def cached_width(width: int, like: Tensor, policy: Any) -> int:
    """Triton would copy a whole cache of another width at each call, to add these same zeros."""
    q = like.new_empty(1, 1, 1, width)
    if explain(q, q, q, policy=policy).backend != "triton":
        return width
    return -(-width // _TRITON_ALIGNMENT) * _TRITON_ALIGNMENT


def widened(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else nn.functional.pad(x, (0, width - x.shape[-1]))
