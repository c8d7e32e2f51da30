"""The names in TRL that it doesn't document."""

from collections.abc import Callable
from typing import Any

# A trainer's methods.
NEW_BATCH = "_generate_and_score_completions"
SAMPLE = "_generate_single_turn"
SCORE = "_get_per_token_logps_and_entropies"
LOSS = "_compute_loss"
METHODS = (NEW_BATCH, SAMPLE, SCORE, LOSS)

# Keys of a batch. All are GRPO's but the last, and RLOO carries them along.
SAMPLED = "sampling_per_token_logps"
OLD = "old_per_token_logps"
SAMPLING_MASK = "sampling_mask"
OLD_SUMS = "old_logps"


def check_methods(trainer: Any) -> None:
    for name in METHODS:
        if not hasattr(trainer, name):
            raise ImportError(
                f"This TRL's {type(trainer).__name__} has no {name}. Install trl==1.20."
            )


def replace(owner: Any, name: str, new: Callable[..., Any]) -> Any:
    """On this instance alone. Returns the method that was there."""
    old = getattr(owner, name)
    vars(owner)[name] = new
    return old


def metrics(trainer: Any, mode: str) -> dict[str, list[float]]:
    """TRL averages each list when it logs, and then empties it."""
    return trainer._metrics[mode]


def trains_entropy(trainer: Any) -> bool:
    return hasattr(trainer, "entropy_coef") and trainer._entropy_bonus_enabled


def wake_weights(generation: Any) -> bool:
    """Returns whether a colocated engine had dropped its weights."""
    if generation.mode != "colocate" or not generation.enable_sleep_mode:
        return False
    from trl.generation.vllm_generation import empty_cache

    empty_cache()
    generation.llm.wake_up(tags=["weights"])
    generation._llm_weights_sleeping = False
    return True
