"""Each line of the guarantee.

The interpreter's `dot` rounds in groups as tensor cores do, so a misplaced tile shows.
"""

import pytest
import torch
from support.guarantee import LINES, Sample, Trial, a_sliding_cache, same_bits

CAUSAL = Sample(135, 37, torch.float16, heads=(2, 1), features=frozenset({"lse"}))
EVERYTHING = frozenset({"window", "softcap", "sinks", "alibi", "value_dim", "lse"})
SAMPLES = {
    "causal": CAUSAL,
    "float32": Sample(36, 33, torch.float32, 8, (1, 1), EVERYTHING),
    "windowed": Sample(72, 69, torch.bfloat16, heads=(2, 1), features=frozenset({"window", "lse"})),
}
MARKS = {"causal": pytest.mark.exhaustive}


# The host's threads take no part in a kernel, so one sample is enough for those lines.
TRIALS = [
    pytest.param(line, sample, id=f"{line.__name__}-{sample}", marks=MARKS.get(sample, ()))
    for line in LINES
    for sample in (["float32"] if "thread" in line.__name__ else SAMPLES)
]


@pytest.mark.slow
@pytest.mark.parametrize(("line", "sample"), TRIALS)
def test_bits_do_not_depend_on(invariant, line, sample):
    line(Trial(invariant, SAMPLES[sample]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "capability", [pytest.param((8, 0), marks=pytest.mark.exhaustive), (9, 0)], ids=str
)
def test_every_row_has_the_bits_of_its_visible_keys_alone(invariant, capability):
    """Rows far enough apart to share a staggered tile, with keys that need no mask among them."""
    trial = Trial(invariant, Sample(330, 200, torch.float16, heads=(2, 1)))
    q, k, v = (x[None] for x in trial.qkv)
    out, lse = invariant(q, k, v, window_size=(200, 0), return_lse=True)
    for row in (199, 200, 201, 264, 265, 329):
        seen = slice(max(row - 200, 0), row + 1)
        alone, alone_lse = invariant(q[:, [row]], k[:, seen], v[:, seen], return_lse=True)
        assert same_bits(alone, out[:, [row]])
        assert same_bits(alone_lse, lse[..., [row]])


@pytest.mark.slow
def test_the_checks_see_misplaced_tiles(subject):
    """Without an invariant policy, windows take the faster tiles that neighbouring rows share."""
    with pytest.raises(AssertionError, match="bits of"):
        a_sliding_cache(Trial(subject, CAUSAL))
