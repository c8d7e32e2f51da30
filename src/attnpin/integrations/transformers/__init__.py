"""Pin a transformers model: its attention always, and all of its arithmetic if invariant."""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"Pinning a model needs transformers, which can't be imported ({error}). "
        "Install it with: pip install 'attnpin[hf]'"
    ) from error

from attnpin.integrations.transformers.compilers import EXACT_OPTIONS
from attnpin.integrations.transformers.compiling import compile
from attnpin.integrations.transformers.pinning import pin, unpin

__all__ = ["EXACT_OPTIONS", "compile", "pin", "unpin"]
