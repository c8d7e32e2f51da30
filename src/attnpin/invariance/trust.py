"""Whose code is taken to do for every input what it was seen to do for one."""

from functools import partial
from typing import Any

# `kernels` is the package with which transformers decorates its layers.
_LIBRARIES = ("torch.", "transformers.", "kernels.", "peft.", "accelerate.", "attnpin.")


def is_library_code(code: Any) -> bool:
    """For a function, a method, a class or an instance of one."""
    if isinstance(code, partial):
        given = (code.func, *code.args, *code.keywords.values())
        return all(is_library_code(each) for each in given if callable(each))
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    home = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None)
    return f"{home}.".startswith(_LIBRARIES)
