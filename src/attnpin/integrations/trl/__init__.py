"""Make TRL's `GRPOTrainer` and `RLOOTrainer` exactly on-policy."""

try:
    import trl  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"This integration needs TRL, which can't be imported ({error}). "
        "Install it with: pip install 'trl>=1.20'"
    ) from error

from attnpin.compat.trl import weights_by_file
from attnpin.integrations.trl.attaching import attach

__all__ = ["attach", "weights_by_file"]
