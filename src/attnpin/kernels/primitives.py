"""The kernels from which the invariant operators are built. Each device type has one such module.

None records gradients. Floats are float32, bfloat16 or float16, with any strides, and sizes may
be zero. Arithmetic is float32, rounded once at the end. Results are new and contiguous. An output
row's bits depend only on that row's inputs. R rows, M/K/N matrix sizes, V vocabulary, X experts,
T tokens, C choices of experts.

A fused kernel also rounds wherever the separate operators that it stands for would, so a pass has
the same bits with it as without.
"""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

Activation = Literal["silu", "sigmoid", "gelu", "gelu_tanh", "softplus"]

# Gradients are added as int64 multiples of STEP. Any two that are below LIMIT can be added.
STEP, LIMIT = 2.0**-46, 2.0**16
RUN = 256  # the most tokens whose products are added as floats first


def heads_inside(like: Tensor, dtype: torch.dtype) -> Tensor:
    """A new `[batch, heads, slots, dim]` that lies as attention reads it, a token at a time."""
    _, heads, slots, dim = shape = like.shape
    return like.new_empty_strided(shape, (slots * heads * dim, dim, heads * dim, 1), dtype=dtype)


def new_norm_gradients(
    x: Tensor, weight_dtype: torch.dtype | None, bias_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor]:
    """An operator can't return None, so what isn't wanted is an empty vector."""
    return (
        x.new_empty(x.shape),
        x.new_empty(0 if weight_dtype is None else x.shape[-1], dtype=weight_dtype),
        x.new_empty(0 if bias_dtype is None else x.shape[-1], dtype=bias_dtype),
    )


def new_spread_choices(
    x_TN: Tensor,
    places_TC: Tensor,
    weights_TC: Tensor | None,
    others_RN: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    like = x_TN if weights_TC is None else weights_TC
    return (
        x_TN.new_empty((places_TC.numel(), x_TN.shape[1]), dtype=dtype),
        like.new_empty(0 if others_RN is None else places_TC.shape),
    )


class Primitives(Protocol):
    def linear(self, x: Tensor, weight_NK: Tensor, bias_N: Tensor | None) -> Tensor:
        """`x @ weight.T + bias` for x `[..., K]`, all of one dtype. Has `batched_matmul`'s bits."""

    def linears(
        self, x: Tensor, weights: list[Tensor], biases: list[Tensor | None]
    ) -> list[Tensor]:
        """`linear` with each weight, for an `x` that isn't empty."""

    def gated_linear(
        self, x: Tensor, weights: list[Tensor], biases: list[Tensor | None], kind: Activation
    ) -> Tensor:
        """`gated` of two such products."""

    def store(self, k: Tensor, v: Tensor, places_T: Tensor, keys: Tensor, values: Tensor) -> None:
        """Write `[T, heads, dim]` into `[pages, slots, heads, dim]`, at int64 places that count
        across the pages and lie within them."""

    def batched_matmul(self, a_BMK: Tensor, b_BKN: Tensor) -> Tensor: ...

    def grouped_matmul(self, a_MK: Tensor, b_XKN: Tensor, ends_X: Tensor) -> Tensor:
        """Rows `ends[x - 1]:ends[x]` times `b[x]`. Rows past the last end give zeros."""

    def grouped_outer(self, a_MK: Tensor, b_MN: Tensor, ends_X: Tensor) -> Tensor:
        """`a[rows].T @ b[rows]` for each group's rows, `[X, K, N]`: `grouped_matmul`'s gradient."""

    def new_sums(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """int64 zeros."""

    def add_products(
        self,
        sums_XMN: Tensor,
        spoiled: Tensor,
        a_RM: Tensor,
        b_RN: Tensor,
        places_R: Tensor,
        ends_X: Tensor,
    ) -> None:
        """`sums[x] += round(a[run].T @ b[run] / STEP)` for each run of group x's rows.

        A run is neighbouring rows with one `places // RUN`. `sums` is contiguous. `spoiled`, one
        int32, is set if a term or a sum reaches `LIMIT`, or isn't finite.
        """

    def add_rows(
        self,
        sums_XN: Tensor,
        spoiled: Tensor,
        terms_RN: Tensor,
        factors_RN: Tensor | None,
        targets_R: Tensor | None,
    ) -> None:
        """The same for `sums[targets[r]] += round(terms[r] * factors[r] / STEP)`, or `sums[0]`."""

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

    def added_norm(
        self,
        first: Tensor,
        second: Tensor,
        weight_N: Tensor | None,
        eps: float,
        weight_offset: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """`first + second`, and its RMS norm."""

    def norm_gradients(
        self,
        x: Tensor,
        grad: Tensor,
        carried: Tensor | None,
        weight_N: Tensor | None,
        eps: float,
        center: bool,
        weight_offset: float,
        weight_dtype: torch.dtype | None,
        bias_dtype: torch.dtype | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Those of `x`, plus `carried`, of the weight and of the bias. With no dtype, empty."""

    def gated(self, gate: Tensor, up: Tensor, kind: Activation) -> Tensor:
        """`activation(gate) * up`, of one shape and dtype."""

    def gated_gradients(
        self, gate: Tensor, up: Tensor, grad: Tensor, kind: Activation
    ) -> tuple[Tensor, Tensor]: ...

    def rotate(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        span: int,
        transposed: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """`x * cos + cat(-high, low) * sin` for the halves of each head's first `span` elements.

        q and k are `[batch, heads, slots, dim]`, and the results lie as `heads_inside` has it. The
        tables are `[batch or 1, slots, span or span / 2]`. `transposed` gives the gradient.
        """

    def softmax(self, x_RN: Tensor) -> Tensor:
        """float32."""

    def route(
        self, logits_TX: Tensor, choices: int, normalize: bool, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The largest of `softmax`, over their `row_sum` if `normalize`; whose they are; and all.

        Ties go to the earlier expert.
        """

    def route_gradient(
        self,
        chances_TX: Tensor,
        chosen_TC: Tensor,
        grad_TC: Tensor,
        normalize: bool,
        dtype: torch.dtype,
    ) -> Tensor: ...

    def sort_choices(self, chosen_TC: Tensor, experts: int) -> tuple[Tensor, Tensor]:
        """Each choice's place in a stable sort, and `grouped_matmul`'s int32 ends.

        Choices past the last expert come last, in no group.
        """

    def combine_choices(
        self, rows_RN: Tensor, places_TC: Tensor, weights_TC: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """`[T, N]`: each token's rows times their weights, added one choice after another."""

    def spread_choices(
        self,
        x_TN: Tensor,
        places_TC: Tensor,
        weights_TC: Tensor | None,
        others_RN: Tensor | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """`[R, N]`: each token at its places, which cover every row once, times its weights.

        With `others`, also its `[T, C]` products with those rows, in the weights' dtype.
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
