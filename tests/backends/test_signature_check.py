"""The script that compares the mocks with the published packages notices a change."""

import inspect
import runpy
import textwrap
from pathlib import Path

import pytest
from support import flash_mocks

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "check_flash_signatures.py"))
SOURCE = textwrap.dedent(inspect.getsource(flash_mocks.Flash2).split("\n", 1)[1])


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("num_splits=0", "num_splits=1", "the package has ['num_splits=1']"),
        ("k=None, v=None", "v=None, k=None", "the order differs"),
        ("def flash_attn_func", "def renamed", "flash_attn_func is not in the package"),
    ],
)
def test_a_changed_signature_is_reported(old, new, told):
    assert list(SCRIPT["differences"]("Flash2", SOURCE)) == []
    (difference,) = SCRIPT["differences"]("Flash2", SOURCE.replace(old, new))
    assert told in difference
