"""Sample tokens with their logprobs, and score them again for training."""

import attnpin.integrations.transformers  # noqa: F401  # says what to install, if need be
from attnpin.integrations.rollouts.sampling import Rollout, rollout
from attnpin.integrations.rollouts.scoring import score

__all__ = ["Rollout", "rollout", "score"]
