"""Tokens are drawn on the device, as NumPy would draw them, with one read of it in a step."""

import traceback
from collections import Counter

import numpy as np
import pytest
import torch
from support.models import padded, pinned, sequences
from torch.overrides import TorchFunctionMode

import attnpin
from attnpin.rl import batches
from attnpin.rl.drawing import below


def test_below_is_numpys_draw_even_where_it_tries_again():
    bounds = [2**40, 2**40 + 1, 101 * 2**39 + 7, 2**58 + 12345, 3 * 2**61 + 1, 2**63 - 1] * 50
    bits = np.stack([np.random.PCG64(seed).random_raw(9) for seed in range(len(bounds))])
    found, tries = below(torch.tensor(bounds)[:, None], torch.from_numpy(bits.view(np.int64)))
    assert tries.max() > 2
    for seed, bound in enumerate(bounds):
        source = np.random.PCG64(seed)
        assert np.random.Generator(source).integers(bound) == found[seed]
        assert source.random_raw() == bits[seed, tries[seed]]


def test_seeds_give_the_tokens_that_they_gave_in_the_last_release():
    prompts = padded(sequences(5, 3), "left")
    drawn = attnpin.rollout(pinned(), **prompts, max_new_tokens=8, seeds=[0, 7], top_p=0.9)
    assert drawn.input_ids[:, 5:].tolist() == [
        [96, 37, 78, 11, 48, 68, 7, 87],
        [74, 5, 56, 86, 74, 15, 5, 77],
    ]


class Reads(TorchFunctionMode):
    """Counts the calls that on a GPU would wait for it."""

    NAMES = frozenset(
        {"item", "tolist", "cpu", "__bool__", "__int__", "__index__", "__float__"}
        | {"nonzero", "masked_select", "unique", "equal"}
    )

    def __init__(self):
        super().__init__()
        self.callers = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        indices = args[1] if name.endswith("etitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        if name in self.NAMES or any(getattr(x, "dtype", None) is torch.bool for x in indices):
            self.callers[traceback.extract_stack(limit=2)[0].name] += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 9, "top_p": 0.8, "return_sampling_mask": True}, {"max_rows": 2}],
    ids=str,
)
def test_a_step_reads_the_device_once(settings, monkeypatch):
    model, reads, steps, decode = pinned(), Reads(), [], batches.Loop._decode

    def sample():
        prompts, ends = padded(sequences(5, 3, 7), "left"), [50, 51, 52]
        attnpin.rollout(
            model, **prompts, max_new_tokens=30, seeds=[0, 1, 2], eos_token_id=ends, **settings
        )

    def watched(loop):
        steps.append(None)
        with reads:
            decode(loop)

    sample()
    sample()  # so that every step is a replay, as on a GPU
    monkeypatch.setattr(batches.Loop, "_decode", watched)
    sample()
    assert len(steps) > 5
    assert reads.callers == {"read": len(steps)}
