"""`verify`: does this model, as it stands, give a token the same bits however it is fed?"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnpin.distributed.wrappers import evaluating, unwrap
from attnpin.parity import batching
from attnpin.parity.agreement import Agreement, agreement
from attnpin.parity.batching import ALONE, PADDING, Way, run
from attnpin.parity.locating import first_difference

_LENGTHS = (23, 7, 13)
_DECODED = 5


@dataclass(frozen=True)
class Verification:
    """`checks` compares each way of batching with running one sequence at a time."""

    checks: dict[str, Agreement]
    module: str | None = None  # the first whose bits differ

    @property
    def ok(self) -> bool:
        return all(check.exact for check in self.checks.values())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        width = max(map(len, self.checks))
        lines = [
            f"{name:<{width}}  {check.share:>6} identical, largest gap {check.largest_gap:.2g}"
            for name, check in self.checks.items()
        ]
        verdict = f"The first module whose bits differ is {self.module}."
        return "\n".join([*lines, "Every way gives the same bits." if self.ok else verdict])


def verify(model: nn.Module) -> Verification:
    """Run a few short sequences in every way that the guarantee covers, and compare the logits.

    The model needn't be pinned. It is run in evaluation mode and left as it was found.
    """
    root = unwrap(model)
    subject = _subject(root)
    sequences = _sequences(subject)
    with evaluating(root):
        expected = _outputs(subject, sequences, ALONE)
        ways = _ways(subject)
        checks = {way.name: agreement(expected, _outputs(subject, sequences, way)) for way in ways}
        failed = next((way for way in ways if not checks[way.name].exact), None)
        if failed is None:
            return Verification(checks)
        module = first_difference(subject, sequences, ALONE, failed) or type(subject).__name__
    prefix = next(name for name, inner in root.named_modules() if inner is subject)
    return Verification(checks, f"{prefix}.{module}" if prefix else module)


def _subject(root: nn.Module) -> Any:
    """The outermost part of the model that gives one output per token."""
    from transformers import PreTrainedModel

    model: Any = next((m for m in root.modules() if isinstance(m, PreTrainedModel)), None)
    if model is None:
        raise TypeError(f"model is a {type(root).__name__}, which holds no transformers model.")
    if model.main_input_name != "input_ids" or getattr(model.config, "is_encoder_decoder", False):
        raise ValueError(
            f"model is a {type(model).__name__}; verify takes a text decoder or a text encoder."
        )
    return model.base_model if model.get_output_embeddings() is None else model


def _sequences(model: Any) -> list[Tensor]:
    config = model.config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None) or max(_LENGTHS)
    generator = torch.Generator().manual_seed(0)
    lengths = [min(length, longest) for length in _LENGTHS]
    tokens = torch.randint(config.vocab_size, (sum(lengths),), generator=generator, device="cpu")
    return list(tokens.to(model.device).split(lengths))


def _ways(model: Any) -> list[Way]:
    ways = [batching.TRAINING, batching.LEFT_PADDED]
    if getattr(model, "_supports_attention_backend", False):
        ways.append(batching.PACKED)
    if any(getattr(module, "is_causal", False) is True for module in model.modules()):
        ways += [batching.decoding(_DECODED), batching.decoding(_DECODED, "static")]
        ways.append(batching.CHUNKED)
    if model.device.type == "cpu":
        ways += [batching.on_threads(1), batching.on_threads(5)]
    return ways


def _outputs(model: Any, sequences: list[Tensor], way: Way) -> Tensor:
    """`[tokens, vocabulary]`, in the order of the sequences."""
    places, rows = [], []

    def keep(places_BS: Tensor, output_BSV: Tensor) -> None:
        real_BS = places_BS.cpu() != PADDING
        places.append(places_BS.cpu()[real_BS])
        rows.append(output_BSV.detach().cpu()[real_BS])

    run(model, sequences, way, keep)
    return torch.cat(rows)[torch.cat(places).argsort()]
