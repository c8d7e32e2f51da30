"""What becomes of each torch operator in an invariant forward pass, by name.

An operator listed nowhere is refused, unless it computes nothing in floating point.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from attnpin.invariance import patches, replacements
from attnpin.ops import opaque

Rule = Callable[..., Any]

# They make, move, cast or choose values, and have no sum or approximation to get wrong.
_EXACT = """
    __get__ __set__ __getitem__ __setitem__ __iter__ __deepcopy__ __neg__ __abs__ __pos__
    size dim numel stride view view_as reshape reshape_as flatten unflatten squeeze unsqueeze
    transpose t permute movedim moveaxis swapaxes expand expand_as broadcast_to broadcast_tensors
    narrow select chunk split split_with_sizes tensor_split unbind cat concat concatenate stack
    hstack vstack repeat repeat_interleave tile roll flip pad tril triu outer
    contiguous clone detach copy requires_grad retain_grad register_hook record_stream pin_memory
    unfold pixel_shuffle pixel_unshuffle swapdims diag_embed meshgrid view_as_complex view_as_real
    to type type_as float bfloat16 half double cpu cuda
    tensor as_tensor scalar_tensor arange eye empty zeros ones full empty_like zeros_like ones_like
    full_like new_empty new_zeros new_ones new_full new_tensor fill zero
    embedding gather take_along_dim index_select index_copy index_fill scatter masked_fill
    masked_scatter masked_select where nan_to_num
    neg abs sign relu relu6 hardtanh clamp clamp_min clamp_max clip maximum minimum floor ceil round
    all_gather all_gather_into_tensor all_gather_single all_to_all_single
    _set_grad_enabled _assert_async _assert _check tag_activation_checkpoint
"""
# What Dynamo makes of `x.T` and its kin on torch 2.16.
_TRANSPOSES = {f"torch.ops.{name}" for name in ("numpy_T", "mT", "matrix_H", "mH")}
EXACT = frozenset(name + suffix for name in _EXACT.split() for suffix in ("", "_")) | _TRANSPOSES

# Invariant as they stand when called without keywords, but not once Inductor has rewritten them.
_SOUND_IN_EAGER: dict[str, Rule] = {
    **{name: partial(opaque.elementwise, name) for name in opaque.UNARY},
    **dict.fromkeys(("add", "__add__", "__radd__"), replacements.add),
    **dict.fromkeys(("sub", "subtract", "__sub__"), replacements.subtract),
    **dict.fromkeys(("rsub", "__rsub__"), replacements.subtract_from),
    **dict.fromkeys(("mul", "multiply", "__mul__", "__rmul__"), replacements.multiply),
    **dict.fromkeys(("div", "divide", "true_divide", "__truediv__"), replacements.quotient),
    **dict.fromkeys(("__rdiv__", "__rtruediv__"), replacements.quotient_of),
}

_REPLACED: dict[str, Rule] = {
    "linear": replacements.linear,
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm"), replacements.matmul),
    **dict.fromkeys(("addmm", "baddbmm"), replacements.addmm),
    "einsum": replacements.einsum,
    "layer_norm": replacements.layer_norm,
    "rms_norm": replacements.rms_norm,
    "sum": replacements.total,
    "mean": replacements.mean,
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), replacements.norm),
    "logsumexp": replacements.logsumexp,
    "softmax": replacements.softmax,
    "log_softmax": replacements.log_softmax,
    "topk": replacements.topk,
    "max": replacements.maximum,
    "min": replacements.minimum,
    "amax": replacements.amax,
    "silu": replacements.silu,
    "sigmoid": replacements.sigmoid,
    "gelu": replacements.gelu,
    "softplus": replacements.softplus,
    **dict.fromkeys(("pow", "__pow__"), replacements.power),
    "square": replacements.square,
    "rsqrt": replacements.rsqrt,
    "polar": replacements.polar,
    **dict.fromkeys(("conv2d", "conv3d"), patches.convolution),
    "avg_pool2d": patches.average,
    "dropout": replacements.dropout,
    "scaled_dot_product_attention": replacements.own_attention,
    "multi_head_attention_forward": replacements.own_attention,
    "flex_attention": replacements.own_attention,
}


def _in_place(rule: Rule, target: Any, *args: Any, **kwargs: Any) -> Any:
    result = rule(target.clone(), *args, **kwargs)  # its gradient may need the old values
    return None if result is None else target.copy_(result)


def _and_in_place(rules: dict[str, Rule]) -> dict[str, Rule]:
    def spelled(name: str) -> str:
        return f"__i{name[2:]}" if name.startswith("__") else f"{name}_"

    return rules | {spelled(name): partial(_in_place, rule) for name, rule in rules.items()}


SOUND_IN_EAGER = frozenset(_and_in_place(_SOUND_IN_EAGER)) | {"__idiv__"}
RULES = _and_in_place(_SOUND_IN_EAGER | _REPLACED)
RULES["__idiv__"] = RULES["div_"]

# For complex64, which some rotary tables are held in.
COMPLEX_RULES: dict[str, Rule] = dict.fromkeys(
    ("mul", "multiply", "__mul__", "__rmul__"), replacements.multiply_complex
)

# They give no floats, yet are random or hand a tensor to code that can't be watched.
UNSOUND = frozenset(
    {"data_ptr", "numpy", "__array__", "__dlpack__", "multinomial", "randint", "randperm"}
)


# Meant to sum over the batch.
LOSSES = frozenset(
    {"cross_entropy", "nll_loss", "kl_div", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
    | {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
)
