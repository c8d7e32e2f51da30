"""Sample tokens with their logprobs, and score them again for training."""

import attnpin.hf  # noqa: F401  # says what to install, if need be
from attnpin.rl.sampling import Rollout, rollout
from attnpin.rl.scoring import score

__all__ = ["Rollout", "rollout", "score"]
