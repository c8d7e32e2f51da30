"""The seed of each sample in a run that is to be the same on any number of ranks."""

import hashlib
import operator
from collections import Counter
from collections.abc import Iterable


def sample_seed(seed: int, step: int, prompt_ids: Iterable[int], number: int) -> int:
    """Under 2**63. `seed` is the run's, and `number` tells a prompt's samples in a step apart."""
    text = repr([operator.index(x) for x in (seed, step, number, *prompt_ids)])
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big") >> 1


def batch_seeds(seed: int, step: int, prompts: Iterable[Iterable[int]]) -> list[int]:
    """One for each row of a step's whole batch, in which a prompt stands once for each sample."""
    seen: Counter[tuple[int, ...]] = Counter()
    seeds = []
    for prompt in (tuple(map(operator.index, ids)) for ids in prompts):
        seeds.append(sample_seed(seed, step, prompt, seen[prompt]))
        seen[prompt] += 1
    return seeds
