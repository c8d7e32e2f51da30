"""For Megatron: a whole invariant model or its attention alone, and flags to and from a policy."""

from attnpin.integrations.megatron.attention import CoreAttention, pinned_spec
from attnpin.integrations.megatron.launch import (
    LaunchSettings,
    add_arguments,
    launch_settings,
    policy_from_args,
)
from attnpin.integrations.megatron.loading import from_transformers, load_transformers
from attnpin.integrations.megatron.lora import add_lora
from attnpin.integrations.megatron.spec import invariant_spec

__all__ = [
    "CoreAttention",
    "LaunchSettings",
    "add_arguments",
    "add_lora",
    "from_transformers",
    "invariant_spec",
    "launch_settings",
    "load_transformers",
    "pinned_spec",
    "policy_from_args",
]
