"""The names that transformers' users import from here."""

from attnpin.hf.compiling import compile
from attnpin.invariance.compilers import EXACT_OPTIONS
from attnpin.pinning import pin, unpin

__all__ = ["EXACT_OPTIONS", "compile", "pin", "unpin"]
