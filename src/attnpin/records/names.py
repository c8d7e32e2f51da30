"""The names that people type for backends."""

import difflib
import re

AUTO = "auto"

# Filled from the registry, which sits above this package, so that a new backend is named once.
BACKEND_NAMES: set[str] = set()

FAMILIES = {
    "flash": ("flash2", "flash3", "flash4"),
    "sdpa": ("cudnn", "sdpa_flash", "sdpa_efficient"),
}

ALIASES = {
    # Megatron
    "fused": "cudnn",
    "unfused": "reference",
    "local": "reference",
    # transformers
    "flash_attention_2": "flash2",
    "flash_attention_3": "flash3",
    "flash_attention_4": "flash4",
    "flex_attention": "flex",
    "eager": "reference",
    "fa2": "flash2",
    "fa3": "flash3",
    "fa4": "flash4",
}


def spelling(name: str) -> str | None:
    """The backend, family or "auto" that `name` stands for, if any."""
    name = name.strip(" \t\r\n'\"").lower().replace("-", "_")
    name = ALIASES.get(name, name)
    return name if name == AUTO or name in FAMILIES or name in BACKEND_NAMES else None


def unknown_name(name: str, source: str) -> str:
    """The error message for a name that `spelling` doesn't know."""
    choices = [AUTO, *sorted(BACKEND_NAMES), *FAMILIES]
    # Left in, this word would make "flash_attn" nearest to one generation, picked by chance.
    stem = re.sub(r"[_-]?(attention|attn)", "", name.lower())
    nearest = difflib.get_close_matches(stem, [*choices, *ALIASES], n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"{source} names an unknown backend, {name!r}.{hint} Choose from {', '.join(choices)}."


def members(name: str) -> tuple[str, ...]:
    """The backends in a family, or the backend itself."""
    return FAMILIES.get(name, (name,))
