"""The settings that can change a model's arithmetic: all but those known not to."""

import hashlib
import json
import math
import re
from typing import Any

HARMLESS = re.compile(
    "|".join(
        (
            # Where it came from, and how it was loaded. The weights show what is tied.
            r"_.*|name_or_path|architectures|auto_map|custom_pipelines|transformers[._].*",
            r"(torch_)?dtype|tie_word_embeddings|.*_plan|pretraining_tp",
            # What a pass returns, and what `generate` or a pipeline makes of that.
            r"use_cache|cache_implementation|return_dict|output_(attentions|hidden_states)",
            r"id2label|label2id|problem_type|task_specific_params|(bos|eos|pad|sep)_token_id",
            # Training only.
            r"training|.*(dropout|pdrop|layerdrop|drop_path|jitter).*|(.*_)?loss(_.*)?",
            r"output_router_logits|initializer_.*|init_std|(gradient|activation)_checkpointing",
        )
    )
)
_LONGEST = 2000  # characters; a longer value, such as a whole vocabulary, is digested


def from_config(config: Any, with_unset: bool = False) -> dict[str, Any]:
    """Those of a transformers model, with a sub-config's under dotted names."""
    return dict(sorted(_flat(config.to_dict(), "", with_unset).items()))


def _flat(values: dict[Any, Any], prefix: str, with_unset: bool) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if (value is None and not with_unset) or HARMLESS.fullmatch(str(name)):
            continue
        value = plain(value)
        text = json.dumps(value, sort_keys=True)
        if isinstance(value, dict) and ("model_type" in value or len(text) <= _LONGEST):
            flat |= _flat(value, f"{prefix}{name}.", with_unset)
        else:
            digest = f"sha256 {hashlib.sha256(text.encode()).hexdigest()}"
            flat[f"{prefix}{name}"] = value if len(text) <= _LONGEST else digest
    return flat


def plain(value: Any) -> Any:
    """As it would come back from a JSON file, where 10000.0 is 10000 and nothing is infinite."""
    if isinstance(value, dict):
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    if isinstance(value, set):
        return sorted(map(plain, value), key=str)
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() else value
    return value if value is None or isinstance(value, int) else str(value)
