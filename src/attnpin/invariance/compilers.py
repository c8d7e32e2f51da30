"""Which compilers keep an invariant model's bits, and a warning for the others."""

import warnings

import torch

from attnpin.compat.dynamo import Trace, constant, current_trace

# Every reduction and transcendental function is opaque to Inductor already. That leaves it adds,
# multiplies and casts, which it must round one by one, as eager torch does.
EXACT_OPTIONS = {
    "emulate_precision_casts": True,
    "cpp.enable_floating_point_contract_flag": "off",
    "cpp.enable_unsafe_math_opt_flag": False,
}
# Older releases drop some 16-bit roundings whatever the options say.
INDUCTOR_CAN_BE_EXACT = bool(torch.__version__ >= "2.13.0a0")
_GENERATE_NO_CODE = ("eager", "aot_eager", "export")


@constant
def warn_unless_bits_are_kept() -> None:
    """Called while Dynamo traces an invariant model."""
    trace = current_trace()
    if trace is None or getattr(trace.graph, "_attnpin_checked", False):
        return
    trace.graph._attnpin_checked = True
    if not _keeps_bits(trace):
        warnings.warn(
            "This model is pinned with invariant=True, but torch.compile may fuse its arithmetic, "
            "and then its logits differ from eager's in the last bits. Use attnpin.compile(model). "
            "For generate(), pass compile_config=CompileConfig(mode=None, options="
            "attnpin.integrations.transformers.EXACT_OPTIONS), or disable_compile=True.",
            stacklevel=2,
        )


def _keeps_bits(trace: Trace) -> bool:
    if trace.compiler in _GENERATE_NO_CODE:
        return True
    if trace.compiler == "inductor":
        options = trace.inductor_options
    else:  # vLLM's compiler hands these to Inductor
        inner = getattr(trace.backend, "compiler_fn", trace.backend)
        options = getattr(inner, "inductor_config", {})
    return INDUCTOR_CAN_BE_EXACT and EXACT_OPTIONS.items() <= options.items()
