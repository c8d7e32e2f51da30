"""Which compilers keep an invariant model's bits, and a warning for the others."""

import warnings
from typing import Any

import torch

from attnpin.records.tracing import constant

# Every reduction and transcendental function is opaque to Inductor already. That leaves it adds,
# multiplies and casts, which it must round one by one, as eager torch does.
EXACT_OPTIONS = {
    "emulate_precision_casts": True,
    "cpp.enable_floating_point_contract_flag": "off",
    "cpp.enable_unsafe_math_opt_flag": False,
}
# Older releases drop some 16-bit roundings whatever the options say.
INDUCTOR_CAN_BE_EXACT = bool(torch.__version__ >= "2.13.0a0")
_EAGER_BACKENDS = ("eager", "aot_eager")


@constant
def warn_unless_bits_are_kept() -> None:
    """Called while Dynamo traces an invariant model."""
    graph = _graph_being_traced()
    if getattr(graph, "_attnpin_checked", False):
        return
    if graph is not None:
        graph._attnpin_checked = True
    if not torch.compiler.is_exporting() and not _keeps_bits(getattr(graph, "compiler_fn", None)):
        warnings.warn(
            "This model is pinned with invariant=True, but torch.compile may fuse its arithmetic, "
            "and then its logits differ from eager's in the last bits. Use attnpin.compile(model). "
            "For generate(), pass compile_config=CompileConfig(mode=None, options="
            "attnpin.integrations.transformers.EXACT_OPTIONS), or disable_compile=True.",
            stacklevel=2,
        )


def _graph_being_traced() -> Any:
    """None if Dynamo's internals have moved, which errs on the side of warning."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        return InstructionTranslator.current_tx().output
    except (ImportError, AttributeError):
        return None


def _keeps_bits(compiler: Any) -> bool:
    backend = getattr(compiler, "_torchdynamo_orig_backend", compiler)
    name = getattr(backend, "compiler_name", None)
    if name == "inductor":
        options = getattr(backend, "config", {})
        return INDUCTOR_CAN_BE_EXACT and EXACT_OPTIONS.items() <= options.items()
    return name in _EAGER_BACKENDS
