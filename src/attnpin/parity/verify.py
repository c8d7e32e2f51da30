"""`verify`: is this model, as it stands, both exact and right?"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from attnpin.distributed.fsdp import reshard
from attnpin.distributed.modes import evaluating
from attnpin.distributed.pins import holds_transformers
from attnpin.distributed.wrappers import unwrap
from attnpin.parity.verification import Verification
from attnpin.parity.verify_module import verify_module


def verify(model: nn.Module, inputs: Tensor | Mapping[str, Any] | None = None) -> Verification:
    """Run a few short sequences in every way that the guarantee covers, and compare the outputs.

    A pinned model is also compared with its stock self, within rounding. The model needn't be
    pinned. It is run in evaluation mode and left as it was found; no other thread may use it
    meanwhile.

    Args:
        model: a transformers model, or any other module that takes one tensor.
        inputs: for a module of your own, an example `[B, S, ...]`. For a transformers model, token
            ids to use in place of random ones, or a processor's output, to check its images too.
    """
    root = unwrap(model)
    if inputs is not None and not isinstance(inputs, (Tensor, Mapping)):
        raise TypeError(
            f"inputs is a {type(inputs).__name__}. Pass a [batch, tokens, ...] tensor, or what a "
            "processor returned."
        )
    with evaluating(root):
        result = _verify(root, inputs)
    reshard(root)
    return result


def _verify(root: nn.Module, inputs: Any) -> Verification:
    if not holds_transformers(root):
        return verify_module(root, inputs)
    from attnpin.parity.verify_model import outermost_model, verify_model

    name, subject = outermost_model(root)
    if isinstance(inputs, Tensor) and name and not hasattr(root, "config"):
        return verify_module(root, inputs)
    result = verify_model(root, subject, inputs)
    return replace(result, module=f"{name}.{result.module}") if name and result.module else result
