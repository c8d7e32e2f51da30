"""The plug-in's own settings, from `additional_config={"attnpin": {...}}`."""

from typing import Any, NamedTuple

import torch

_TYPES = {"lock": str, "adapter": str, "autocast": bool}


class Options(NamedTuple):
    lock: str | None = None  # a lock file that the engine must match
    adapter: str | None = None  # a saved LoRA adapter, which is applied unmerged
    autocast: bool = False  # to the model's own dtype

    def check_dtypes(self, dtype: torch.dtype, head_dtype: torch.dtype) -> None:
        if head_dtype not in (dtype, torch.float32):
            raise ValueError(f"head_dtype is {head_dtype}; it must be float32 or the model's own.")
        if self.autocast and dtype == torch.float32:
            raise ValueError("additional_config asks for autocast, which needs a 16-bit dtype.")

    @staticmethod
    def of(config: Any) -> "Options":
        extras = config.additional_config
        given = extras.get("attnpin", {}) if isinstance(extras, dict) else {}
        if not isinstance(given, dict) or not all(
            isinstance(value, _TYPES.get(name, ())) for name, value in given.items()
        ):
            raise ValueError(
                f"additional_config['attnpin'] is {given!r}. It takes a dict with any of 'lock' "
                "and 'adapter' (paths, as strings) and 'autocast' (true or false)."
            )
        return Options(**given)
