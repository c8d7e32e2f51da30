"""For Megatron-style launchers: flags to a policy, and a policy to Megatron's own settings."""

import argparse
from collections.abc import Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

from attnpin.dispatch.environment import NONDETERMINISM
from attnpin.records.names import AUTO, FAMILIES, members
from attnpin.records.policy import Policy, canonical

# Megatron asserts that each of these is unset or equal to what its --attention-backend implies.
_CHECKED = {"flash": "NVTE_FLASH_ATTN", "fused": "NVTE_FUSED_ATTN", "unfused": "NVTE_UNFUSED_ATTN"}
_MEGATRON_NAMES = {
    AUTO: "auto",
    "cudnn": "fused",
    "reference": "unfused",
    **dict.fromkeys(("flash", *FAMILIES["flash"]), "flash"),
}


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags that `policy_from_args` reads. Those that `parser` has already are kept."""
    names = {"type": _names, "metavar": "NAME[,NAME...]"}
    switch = {"action": argparse.BooleanOptionalAction}
    flags: dict[str, dict[str, Any]] = {
        "--attention-backend": names | {"help": "backends that may run, in order of preference"},
        "--attention-exclude": names | {"help": "backends that must not run"},
        "--attention-deterministic": switch | {"help": "the same bits on every run"},
        "--attention-invariant": switch | {"help": "the same bits in training and inference"},
    }
    group = parser.add_argument_group("attention")
    for flag, options in flags.items():
        if flag not in parser._option_string_actions:
            group.add_argument(flag, **options)
    return parser


def policy_from_args(args: Any) -> Policy:
    """The whole policy, from `add_arguments`' flags and from Megatron's own.

    Megatron's are `attention_backend`, `use_flash_attn`, `flash_attention_version`,
    `deterministic_mode` and `batch_invariant_mode`. What `args` lacks is left unset. A
    dictionary will do.
    """
    if isinstance(args, Mapping):  # getattr would find nothing, and drop every setting
        args = SimpleNamespace(**args)
    return Policy(
        _backend(args),
        exclude=getattr(args, "attention_exclude", None) or (),
        deterministic=_either(args, "attention_deterministic", "deterministic_mode"),
        invariant=_either(args, "attention_invariant", "batch_invariant_mode"),
    )


def _names(text: str) -> str:
    try:
        return ",".join(canonical(text, "it"))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _either(args: Any, ours: str, megatrons: str) -> bool | None:
    said = getattr(args, ours, None)
    if not getattr(args, megatrons, False):
        return said  # Megatron's False is only its default
    if said is False:
        raise ValueError(f"{megatrons} is on and {ours} is off. Drop one of the two.")
    return True


def _backend(args: Any) -> tuple[str, ...] | None:
    backend = getattr(args, "attention_backend", None)
    if isinstance(backend, Enum):  # Megatron's AttnBackend, whose `auto` is only its default
        backend = None if backend.name == AUTO else backend.name
    names = None if backend is None else canonical(backend, "attention_backend")
    version = getattr(args, "flash_attention_version", None)
    if version is not None:
        demand, setting = f"flash{version}", f"flash_attention_version is {version!r}"
        if demand not in FAMILIES["flash"]:
            raise ValueError(f"{setting}; it must be 2, 3 or 4, or None for any.")
    elif getattr(args, "use_flash_attn", False):
        demand, setting = "flash", "use_flash_attn is on"
    else:
        return names
    if names in (None, (AUTO,), ("flash",)):
        return (demand,)
    if names and all(name in members(demand) for name in names):
        return names
    raise ValueError(f"{setting}, but attention_backend is {backend!r}. Drop one of the two.")


class LaunchSettings(NamedTuple):
    variables: dict[str, str]
    flags: list[str]  # for Megatron's command line
    warnings: list[str]


def launch_settings(
    backend: str = AUTO, *, deterministic: bool = False, invariant: bool = False
) -> LaunchSettings:
    """What makes TransformerEngine, Megatron and attnpin all run `backend`. Sets nothing."""
    name, megatron_name = _for_megatron(backend)
    variables = {
        variable: str(int(megatron_name in (kind, AUTO))) for kind, variable in _CHECKED.items()
    }
    settings = LaunchSettings(variables, ["--attention-backend", megatron_name], [])
    if megatron_name in ("flash", AUTO):
        for generation in FAMILIES["flash"]:
            permitted = name in (generation, "flash", AUTO)
            variables[f"NVTE_FLASH_ATTN_V{generation[-1]}"] = str(int(permitted))
    if name in FAMILIES["flash"]:
        settings.warnings.append(
            "Older TransformerEngine releases ignore NVTE_FLASH_ATTN_V2, _V3 and _V4, and choose "
            "among the generations installed. To see which ran, set NVTE_DEBUG=1 and "
            "NVTE_DEBUG_LEVEL=1."
        )
    if megatron_name == "local":
        settings.flags.extend(["--spec", "local"])  # which Megatron asserts
        settings.warnings.append(
            "Megatron's `local` bypasses TransformerEngine and switches off all its backends, "
            "which rules out attnpin's `reference` on CUDA. `unfused` doesn't."
        )
    else:
        variables["ATTNPIN_BACKEND"] = name
    if deterministic or invariant:
        _add_determinism(settings, megatron_name)
    if invariant:
        _add_invariance(settings, name, megatron_name)
    return settings


def _for_megatron(backend: str) -> tuple[str, str]:
    names = canonical(backend, "backend")
    if len(names) != 1 or names[0] not in _MEGATRON_NAMES:
        raise ValueError(
            f"backend is {backend!r}, which Megatron and TransformerEngine can't be told to run. "
            "Choose one of flash, flash2, flash3, flash4, fused, unfused, local and auto."
        )
    return names[0], "local" if backend.strip().lower() == "local" else _MEGATRON_NAMES[names[0]]


def _add_determinism(settings: LaunchSettings, megatron_name: str) -> None:
    settings.variables.update({NONDETERMINISM: "0", "ATTNPIN_DETERMINISTIC": "1"})
    # --deterministic-mode asserts that NCCL's algorithm is fixed, and sets torch's own flag.
    settings.variables.update({"NCCL_ALGO": "Ring", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"})
    settings.flags.append("--deterministic-mode")
    if megatron_name == "flash":
        settings.warnings.append(
            "Some Megatron Bridge releases refuse deterministic mode with flash. If yours does, "
            f"leave --deterministic-mode out: {NONDETERMINISM}=0 is enough for attention."
        )


def _add_invariance(settings: LaunchSettings, name: str, megatron_name: str) -> None:
    if megatron_name != "flash":
        raise ValueError(
            f"Megatron's batch-invariant mode needs FlashAttention, not {megatron_name!r}. "
            "Choose flash3 or flash4."
        )
    settings.variables["ATTNPIN_INVARIANT"] = "1"
    settings.flags.extend(["--batch-invariant-mode", "--bf16", "--attention-dropout", "0"])
    if name in ("flash3", "flash4"):
        settings.flags.extend(["--flash-attention-version", name[-1]])
        settings.warnings.append("megatron-core 0.16 has no --flash-attention-version: drop it.")
    else:
        settings.warnings.append(
            "megatron-core 0.21's batch-invariant mode needs FlashAttention 3 or 4, named, and "
            "refuses these flags. Choose flash3 or flash4, unless yours is as old as 0.16."
        )
