"""The names in TRL that it doesn't document, and our one patch to a class of its."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# A trainer's methods.
NEW_BATCH = "_generate_and_score_completions"
SAMPLE = "_generate_single_turn"
SCORE = "_get_per_token_logps_and_entropies"
LOSS = "_compute_loss"
ORDER = "_get_train_sampler"
CLIP = "_clip_grad_norm"
NORM = "_get_grad_norm"
METHODS = (NEW_BATCH, SAMPLE, SCORE, LOSS, ORDER, CLIP, NORM)
# Those that decide which samples a step has, and what each token weighs in it.
STEP_METHODS = (LOSS, ORDER, "compute_loss", "training_step", "_prepare_inputs")

# Keys of a batch. All are GRPO's but the last, and RLOO carries them along.
SAMPLED = "sampling_per_token_logps"
OLD = "old_per_token_logps"
SAMPLING_MASK = "sampling_mask"
TOKENS = "num_items_in_batch"
OLD_SUMS = "old_logps"


def check_methods(trainer: Any) -> None:
    for name in METHODS:
        if not hasattr(trainer, name):
            raise ImportError(
                f"This TRL's {type(trainer).__name__} has no {name}. Install trl==1.20."
            )


def replace(owner: Any, name: str, new: Any) -> Any:
    """On this instance alone. Returns what was there."""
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


def resend_weights(trainer: Any) -> None:
    """TRL sends them to its engine only when the step's number has changed."""
    replace(trainer, "_last_loaded_step", -1)


@contextmanager
def weights_by_file() -> Iterator[None]:
    """Make a trainer in this block for a vLLM server that NCCL can't reach, as on a CPU.

    TRL then opens no communicator, and `attach` sends weights through the temporary folder.
    """
    from trl.generation.vllm_client import VLLMClient

    stock, VLLMClient.init_communicator = VLLMClient.init_communicator, lambda *_, **__: None
    try:
        yield
    finally:
        VLLMClient.init_communicator = stock
