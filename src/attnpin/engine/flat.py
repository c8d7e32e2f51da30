"""Whether a model can take many sequences as one flat row, and the same bits come out."""

from torch import nn

from attnpin.distributed.pins import policy_of
from attnpin.distributed.wrappers import path_to, unwrap
from attnpin.hf.entries import ModelEntry
from attnpin.hf.traits import Traits, traits_of
from attnpin.invariance.forwards import forward_of
from attnpin.invariance.trust import foreign_code


def objection(model: nn.Module) -> str | None:
    """Why it can't, as the end of a sentence. Reads only what every rank has alike."""
    root, policy = unwrap(model), policy_of(model)
    if policy is None or not policy.invariant:
        return "it isn't pinned with invariant=True"
    for wrapper in path_to(model, root):
        for config in getattr(wrapper, "peft_config", {}).values():
            if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
                return "its adapter treats each row of a batch as a whole"
    if (culprit := foreign_code(root)) is not None:
        return f"it runs {culprit}, which may expect a row for each sequence"
    for traits in all_traits(root):
        if not traits.takes_cache:  # an encoder of images or sounds
            continue
        if not traits.takes_positions:
            return "it takes no position_ids"
        if traits.blind_layer is not None:
            return f"it has {traits.blind_layer}"
        if not traits.uses_keywords:
            return "its layers drop keywords"
    return None


def first_position(root: nn.Module) -> int:
    return all_traits(root)[0].first_position


def all_traits(root: nn.Module) -> list[Traits]:
    entries = (x for x in map(forward_of, root.modules()) if isinstance(x, ModelEntry))
    return [entry.traits or traits_of(entry.module) for entry in entries]
