"""What a pinned layer may cost."""

import json

import pytest
import torch
from typer.testing import CliRunner

from attnpin.bench import counts
from attnpin.cli.main import app

BOUNDS = {
    "kernels, forward": 15,
    "kernels, forward, with experts": 22,
    "kernels, forward and backward": 60,
    "kernels, decoding step": 12,
    "bytes outside products, a token and hidden unit": 220,
}


def test_kernels_and_bytes_are_counted_but_not_views_or_products():
    x = torch.ones(4, 8)
    with counts.Kernels() as seen:
        (x.T @ x).view(-1)[:8].add(x[0].clone()).new_empty(3)
    assert (seen.names, seen.bytes) == ({"mm": 1, "clone": 1, "add": 1}, 5 * 8 * 4)


@pytest.mark.parametrize("what", BOUNDS)
def test_a_pinned_layer_is_within_its_bound(what):
    assert 0 < counts.of_one_layer(what, pinned=True) <= BOUNDS[what]


@pytest.mark.parametrize("what", ["Python calls, forward", "Python calls, decoding step"])
def test_it_makes_at_most_twice_stocks_python_calls(what):
    assert 0 < counts.of_one_layer(what, pinned=True) <= 2 * counts.of_one_layer(what, pinned=False)


@pytest.mark.exhaustive
def test_the_command_reports_them_beside_stocks():
    run = CliRunner().invoke
    found = json.loads(run(app, ["bench", "--only", "counts", "--json"]).stdout)["counts"]
    assert all(row["stock"] > BOUNDS[row["what"]] for row in found if row["what"] in BOUNDS)
    assert len(found) == len(BOUNDS) + 2
    assert "kernels, forward and backward" in run(app, ["bench", "--only", "counts"]).stdout
