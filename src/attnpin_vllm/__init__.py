"""attnpin's entry points in vLLM, which calls them in every process that it starts.

They are outside `attnpin` so that, unless ATTNPIN_VLLM is on, nothing else of it is imported.
"""

import logging
import os

TESTED = ("0.24", "0.35", "0.36")
_VALUES = {"": False, "0": False, "false": False, "no": False, "off": False}
_VALUES |= {"1": True, "true": True, "yes": True, "on": True}


def is_on() -> bool:
    value = os.environ.get("ATTNPIN_VLLM", "")
    if value.strip().lower() not in _VALUES:
        raise ValueError(f"ATTNPIN_VLLM is {value!r}. Set it to 1 or 0.")
    return _VALUES[value.strip().lower()]


def register() -> None:
    """For `vllm.general_plugins`."""
    if not is_on():
        return
    if not _is_tested():
        raise RuntimeError(
            f"ATTNPIN_VLLM is on, but attnpin is exact only with vLLM {', '.join(TESTED)}, and "
            f"this is {_version()}. Install 'vllm=={TESTED[-1]}.*', or unset ATTNPIN_VLLM."
        )
    _quieten()
    from attnpin.integrations.vllm import plugin

    plugin.register()


def platform() -> str | None:
    """For `vllm.platform_plugins`. With a GPU, vLLM's own platform stays."""
    if not is_on() or not _is_tested():
        return None
    _quieten()
    import torch

    return None if torch.cuda.device_count() else "attnpin.integrations.vllm.cpu.platform.Platform"


def _quieten() -> None:
    for name in ("vllm.utils.import_utils", "vllm.transformers_utils.config"):
        logging.getLogger(name).addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """Not that we replace its config parsers, nor that a decoder of videos isn't installed."""
    text = record.getMessage()
    return "attnpin.integrations" not in text and "torchcodec" not in text


def _version() -> str:
    from importlib.metadata import version

    return version("vllm")


def _is_tested() -> bool:
    return _version().startswith(tuple(f"{release}." for release in TESTED))
