"""For Megatron: an attention module for its layer specs, and its flags to and from a policy."""

from attnpin.integrations.megatron.attention import CoreAttention, pinned_spec
from attnpin.integrations.megatron.launch import (
    LaunchSettings,
    add_arguments,
    launch_settings,
    policy_from_args,
)

__all__ = [
    "CoreAttention",
    "LaunchSettings",
    "add_arguments",
    "launch_settings",
    "pinned_spec",
    "policy_from_args",
]
