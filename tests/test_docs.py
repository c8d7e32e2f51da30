"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from support.isolation import VARIABLES
from support.meshes import torchrun
from support.models import SMOLLM2, tiny
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Each `python` block, preceded by blank lines so that a traceback gives the page's line."""
    text = page.read_text()
    blocks = re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


@pytest.fixture(scope="module", params=["tiny", pytest.param("real", marks=pytest.mark.exhaustive)])
def model(request, tmp_path_factory):
    """A folder with SmolLM2, or with a tiny model that has its tokenizer and dtype."""
    if request.param == "real":
        return snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    folder, words = tmp_path_factory.mktemp("model"), AutoTokenizer.from_pretrained(SMOLLM2)
    words.save_pretrained(folder)
    tiny(dtype=torch.bfloat16, vocab_size=len(words), max_position_embeddings=512).save_pretrained(
        folder
    )
    return str(folder)


def pages(wanted):
    found = [page for page in PAGES if examples(page) and host_of(page) == wanted]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


def host_of(page):
    source = "".join(examples(page))
    hosts = "ATTNPIN_VLLM", "ATTNPIN_SGLANG", "init_device_mesh"  # `make test-sglang` runs its own
    return next((host for host in hosts if host in source), None)


@pytest.mark.slow
@pytest.mark.hub
class TestExamplesRun:
    @pages(None)
    def test_here(self, page, model, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        namespace = {"__name__": "example"}
        for source in examples(page):
            exec(compile(source.replace(SMOLLM2, model), page, "exec"), namespace)

    @pages("init_device_mesh")
    def test_on_two_ranks(self, page, model, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        Path("example.py").write_text("".join(examples(page)).replace(SMOLLM2, model))
        done = torchrun(2, "example.py")
        assert done.returncode == 0, done.stderr[-4000:]

    @pages("ATTNPIN_VLLM")
    def test_with_vllm(self, page, model, tmp_path):
        (tmp_path / "example.py").write_text("".join(examples(page)).replace(SMOLLM2, model))
        variables = (
            os.environ
            | VARIABLES
            | {"VLLM_CACHE_ROOT": str(tmp_path), "VLLM_LOGGING_LEVEL": "WARNING"}
        )
        del variables["ATTNPIN_VLLM"]
        command = [sys.executable, "example.py"]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        for noise in ("Traceback", "already registered"):
            assert noise not in done.stdout + done.stderr


def test_no_python_is_fenced_so_as_not_to_run():
    assert [page.name for page in PAGES if "```py\n" in page.read_text()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
