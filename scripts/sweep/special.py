"""What the general rules of shrinking can't know about a model type."""

from typing import Any

# Given to the default config, before it is shrunk.
ARGUMENTS: dict[str, dict[str, Any]] = {}

# Applied after shrinking, to a config or sub-config of that type.
SETTINGS: dict[str, dict[str, Any]] = {}
