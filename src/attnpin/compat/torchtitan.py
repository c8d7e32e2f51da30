"""torchtitan's private names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# A router's setting that deals tokens out in turn, whatever their scores.
FORCED_BALANCE = "_debug_force_load_balance"


@contextmanager
def with_head(decoder: Any) -> Iterator[None]:
    """A trainer with a chunked loss has told the model to stop at its hidden states."""
    before, decoder._skip_lm_head = decoder._skip_lm_head, False
    try:
        yield
    finally:
        decoder._skip_lm_head = before
