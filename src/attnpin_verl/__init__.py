"""attnpin's entry point in verl, which imports it in every process that imports verl.

It is outside `attnpin` so that, unless ATTNPIN_VERL is on, nothing else of it is imported.
"""

import os

TESTED = "0.9.1"


def _is_on() -> bool:
    value = os.environ.get("ATTNPIN_VERL", "").strip().lower()
    if value in ("1", "true", "yes", "on"):
        return True
    if value not in ("", "0", "false", "no", "off"):
        raise ValueError(f"ATTNPIN_VERL is {value!r}. Set it to 1 or 0.")
    return False


def _register() -> None:
    from importlib.metadata import version

    if version("verl") != TESTED:
        raise RuntimeError(
            f"ATTNPIN_VERL is on, but attnpin is exact only with verl {TESTED}, and this is "
            f"{version('verl')}. Install 'verl[vllm]=={TESTED}', or unset ATTNPIN_VERL."
        )
    from attnpin.integrations.verl import plugin

    plugin.register()


try:
    if _is_on():
        _register()
except Exception as error:  # which verl would swallow, and then train without us
    raise SystemExit(f"attnpin can't start in verl. {type(error).__name__}: {error}") from error
