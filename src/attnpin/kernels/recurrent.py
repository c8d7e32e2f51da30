"""The kernels of layers that carry a state from token to token. Each device type has one module.

The rules of `primitives` hold. A token's bits depend only on the tokens before it in its document,
and on the state that they start from. Padding gets zeros, and is never read.

B batch, S slots, N sequences, P a pool's states, H heads, G groups of heads that share q and k,
K and V a state's rows and columns, C channels, W a convolution's width, L inputs in its state.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# On these devices a pinned model's scans take CHUNK tokens at a time, counted from a document's
# first. The number is part of the numerics.
CHUNKED_DEVICES = ("cuda",)
CHUNK = 32
COUNT_WIDTH = 16  # copies of a record's count, so that the next record is aligned
_WIDEST_IN_CHUNKS = 256


def takes_chunks(device_type: str, K: int, V: int) -> bool:
    """For a scan with one decay for each head. Any other is the recurrence on every device."""
    return device_type in CHUNKED_DEVICES and max(K, V) <= _WIDEST_IN_CHUNKS


def record_width(K: int, V: int) -> int:
    """The chunked form keeps a float32 *record* for each head, in place of a state.

    It holds the state at the end of the last full chunk; k, v, g and beta of the tokens since; and
    their count. Zeros are the record of no tokens.
    """
    return K * V + CHUNK * (K + V + 2) + COUNT_WIDTH


class Division(NamedTuple):
    """How `[B, S]` slots divide into sequences, and where their states are."""

    mask_BS: Tensor | None = None  # false for padding
    seq_idx_BS: Tensor | None = None  # the state starts again from zeros where this changes
    cu_seqlens: Tensor | None = None  # for a batch of one. Without it, each row is a sequence.
    slots_N: Tensor | None = None  # places in a pool. An empty sequence then has none.
    resumes_N: Tensor | None = None  # false for a sequence that starts from zeros

    def sequences(self, x: Tensor) -> int:
        return x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    def result_like(self, x: Tensor) -> Tensor:
        """Contiguous, with zeros where no kernel will write."""
        whole = self.mask_BS is None and self.cu_seqlens is None
        return x.new_empty(x.shape) if whole else x.new_zeros(x.shape)

    def without_padding(self, x: Tensor) -> Tensor:
        """Zeros there, so that its NaNs reach no gradient."""
        rest = [1] * (x.ndim - 2)
        if self.mask_BS is not None:
            x = torch.where(self.mask_BS.view(*x.shape[:2], *rest), x, 0)
        if self.cu_seqlens is not None:
            slots_S = torch.arange(x.shape[1], device=x.device)
            x = torch.where((slots_S < self.cu_seqlens[-1]).view(-1, *rest), x, 0)
        return x


class Scan(NamedTuple):
    """For each token: `S *= exp(g)`, `S += outer(k, beta * (v - r))`, `out = scale * q @ S`.

    `r` is `k @ S` if `delta`, and otherwise zero. `skip * v` is added to the output.
    """

    q_BSGK: Tensor
    k_BSGK: Tensor
    v_BSHV: Tensor
    g_BSHK: Tensor  # float32; its last dimension may be 1
    beta_BSH: Tensor  # float32
    skip_H: Tensor | None  # float32
    initial_PHKV: Tensor | None  # float32, with contiguous rows. In chunks, `[P, H, width]`.
    scale: float
    normalize: bool  # q and k, to unit length
    delta: bool


class Convolution(NamedTuple):
    x_BSC: Tensor
    weight_CW: Tensor
    bias_C: Tensor | None
    initial_PLC: Tensor | None  # with contiguous rows
    kept: int  # L, at least W - 1
    silu: bool


class Scans(Protocol):
    """`final` is filled with the last states, and may be the initial ones' own tensor."""

    def scan(self, call: Scan, division: Division, final: Tensor | None) -> Tensor: ...

    def scan_gradients(
        self, call: Scan, division: Division, dout: Tensor, dfinal: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        """Those of q, k, v, g, beta and the initial state.

        The first two are float32 `[B, S, G, parts, K]`, still to be summed over their parts.
        """


class Recurrences(Scans, Protocol):
    chunked: Scans  # only for `CHUNKED_DEVICES`

    def convolution(
        self, call: Convolution, division: Division, final: Tensor | None
    ) -> Tensor: ...

    def convolution_gradients(
        self, call: Convolution, division: Division, dout: Tensor, dfinal: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Those of x, the weight as float32 `[W, C]`, the bias as float32, and the state."""
