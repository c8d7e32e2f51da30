"""Sample tokens with their logprobs, and score them again for training."""

import sys

from attnpin.hf import precision  # which first says what to install, if need be
from attnpin.rl.sampling import Rollout, rollout
from attnpin.rl.scoring import score

__all__ = ["Rollout", "rollout", "score"]

# A pickled model with a float32 head names its hooks by this path.
sys.modules[f"{__name__}.precision"] = precision
