import math

import pytest
import torch

import attnpin
from attnpin.rl.ratios import Ratios

SAMPLED = torch.tensor([-1.0, -2.0, -3.0])


def test_figures_join_over_ranks_and_steps_and_keep_their_extremes():
    rows = []
    Ratios.of(SAMPLED[:0], SAMPLED[:0], lambda row: rows.append(row) or row)
    first = Ratios.of(SAMPLED, SAMPLED + 0.25, lambda row: torch.cat([*rows, row]))
    assert first == (0.25, 0.25, 0, 3)
    both = Ratios().joined(first).joined(Ratios.of(SAMPLED, torch.tensor([-1.0, -2.5, -3.0])))
    assert list(both.metrics().values()) == pytest.approx(
        [2 / 6, 0.5, math.exp(-0.5), math.exp(0.25)]
    )
    assert list(Ratios().metrics().values()) == [1, 0, 1, 1]


@pytest.mark.parametrize("odd", [torch.nan, -torch.inf, -3.0000002])
def test_any_difference_is_raised_warned_of_or_only_logged(odd):
    Ratios.of(SAMPLED, SAMPLED).check("raise", 1)
    found = Ratios.of(SAMPLED, torch.tensor([-1.0, -2.0, odd]))
    with pytest.raises(attnpin.InvarianceError, match="At step 4, 1 of 3 logprobs differ"):
        found.check("raise", 4)
    with pytest.warns(UserWarning, match="1 of 3 logprobs differ"):
        found.check("warn", None)
    found.check("log", 4)
    assert found.gap > 0


def test_shapes_are_not_broadcast():
    with pytest.raises(ValueError, match="one of each for every sampled token"):
        Ratios.of(SAMPLED, SAMPLED[:1])
