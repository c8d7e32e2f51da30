"""attnpin's entry point in SGLang, which calls it in every process that it starts.

It is outside `attnpin` so that, unless ATTNPIN_SGLANG is on, nothing else of it is imported.
"""

import os
import sys
import traceback

TESTED = "1.0.1"


def register() -> None:
    """SGLang would log any `Exception` and serve its stock model, so a failure ends the process."""
    value = os.environ.get("ATTNPIN_SGLANG", "")
    if value.strip().lower() in ("", "0", "false", "no", "off"):
        return
    try:
        _register(value)
    except Exception as error:
        traceback.print_exc()
        # It loads plug-ins once, so a caller that caught this would get a stock engine next time.
        if (loader := sys.modules.get("sglang.srt.plugins")) is not None:
            vars(loader)["_plugins_loaded"] = False
        raise SystemExit(f"ATTNPIN_SGLANG is on, but attnpin's plug-in failed: {error}") from error


def _register(value: str) -> None:
    from sglang import __version__

    if value.strip().lower() not in ("1", "true", "yes", "on"):
        raise ValueError(f"ATTNPIN_SGLANG is {value!r}. Set it to 1 or 0.")
    if __version__.partition("+")[0] != TESTED:
        raise RuntimeError(
            f"attnpin is exact only with SGLang {TESTED}, and this is {__version__}. Install "
            f"'sglang=={TESTED}', or unset ATTNPIN_SGLANG."
        )
    from attnpin.integrations.sglang import plugin

    plugin.register()
