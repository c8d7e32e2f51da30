"""The kernels from which the invariant operators are built. Each device type has one such module.

None records gradients. Floats are float32, bfloat16 or float16, with any strides, and sizes may
be zero. Arithmetic is float32, rounded once at the end. Results are new and contiguous. An output
row's bits depend only on that row's inputs. R rows, M/K/N matrix sizes, V vocabulary, X experts.
"""

from typing import Literal, Protocol

import torch
from torch import Tensor

Activation = Literal["silu", "sigmoid", "gelu", "gelu_tanh", "softplus"]


class Primitives(Protocol):
    def linear(self, x: Tensor, weight_NK: Tensor, bias_N: Tensor | None) -> Tensor:
        """`x @ weight.T + bias` for x `[..., K]`, all of one dtype. Has `batched_matmul`'s bits."""

    def batched_matmul(self, a_BMK: Tensor, b_BKN: Tensor) -> Tensor: ...

    def grouped_matmul(self, a_MK: Tensor, b_XKN: Tensor, ends_X: Tensor) -> Tensor:
        """Rows `ends[x - 1]:ends[x]` times `b[x]`. Rows past the last end give zeros."""

    def grouped_outer(self, a_MK: Tensor, b_MN: Tensor, ends_X: Tensor) -> Tensor:
        """`a[rows].T @ b[rows]` for each group's rows, `[X, K, N]`: `grouped_matmul`'s gradient."""

    def row_sum(self, x_RN: Tensor) -> Tensor:
        """`[R]`, float32."""

    def norm(
        self,
        x: Tensor,
        weight_N: Tensor | None,
        bias_N: Tensor | None,
        eps: float,
        center: bool,
        weight_offset: float,
        dtype: torch.dtype,
    ) -> Tensor:
        """RMS norm of `[..., N]`, or layer norm if `center`, times `weight + weight_offset`.

        `x`, `weight`, `bias` and the result (`dtype`) may all differ in dtype.
        """

    def activation(self, x: Tensor, kind: Activation) -> Tensor: ...

    def activation_gradient(self, x: Tensor, grad: Tensor, kind: Activation) -> Tensor: ...

    def logprobs(
        self, logits_RV: Tensor, tokens_R: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Each int64 token's logprob under `logits / temperature`, `[R]`, and row statistics.

        Those are `[R, 2]`: the row's maximum and its log-sum-exp less that, kept apart since large
        logits would swallow the second. All float32. A token outside the vocabulary is an error.
        """

    def logprobs_gradient(
        self,
        logits_RV: Tensor,
        tokens_R: Tensor,
        temperature: float,
        statistics: Tensor,
        grad_R: Tensor,
    ) -> Tensor:
        """The gradient of `logits`, in their dtype."""
