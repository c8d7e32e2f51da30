"""The examples in release 0.1's manual run unchanged."""

import re
from pathlib import Path

import pytest

_, *SECTIONS = re.split(
    r"^## ", Path(__file__).with_name("fea7476-examples.txt").read_text(), flags=re.MULTILINE
)
PAGES = [
    pytest.param(
        section,
        id=section.partition("\n")[0],
        marks=[pytest.mark.hub, pytest.mark.exhaustive] if "from_pretrained" in section else [],
    )
    for section in SECTIONS
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_a_released_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "example"})
