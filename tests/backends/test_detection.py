"""Finding optional packages, in every state that people have them in."""

import importlib
import sys
from importlib import metadata

import pytest
from support import flash_mocks

from attnpin.backends.registry import BACKENDS

WORKS = "def flash_attn_func(q, k, v, sm_margin=0, return_attn_probs=False): ..."
MODULES = {
    "flash2": ("flash_attn", "flash_attn/__init__.py"),
    "flash3": ("flash_attn_3", "flash_attn_interface.py"),
    "flash4": ("flash_attn_4", "flash_attn/cute/__init__.py"),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a distribution's files as pip would."""
    if any(d.name.startswith(("flash-attn", "flash_attn")) for d in metadata.distributions()):
        pytest.skip("a real FlashAttention is installed")
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, source, path=None):
        distribution, usual_path = MODULES[name]
        files = {
            f"{distribution}-9.9.dist-info/METADATA": f"Name: {distribution}\nVersion: 9.9\n",
            path or usual_path: source,
        }
        for relative, text in files.items():
            (tmp_path / relative).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / relative).write_text(text)
        importlib.invalidate_caches()

    with flash_mocks.hidden():
        yield write


@pytest.mark.parametrize("name", MODULES)
def test_an_absent_package_comes_with_a_remedy(install, name):
    found = BACKENDS[name].installation()
    assert "not installed" in found.problem
    assert "pip install" in found.remedy


@pytest.mark.parametrize("name", MODULES)
def test_each_generation_is_found_alone(install, name):
    install(name, WORKS)
    states = {other: BACKENDS[other].installation() for other in MODULES}
    assert [other for other, state in states.items() if state.problem is None] == [name]
    assert states[name].version == "9.9"


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("raise ImportError('undefined symbol: _ZN3c10')", "undefined symbol: _ZN3c10"),
        ("raise OSError('libcudart.so.12: no such file')", "libcudart.so.12"),
        ("raise SystemExit('no GPU')", "no GPU"),
        ("def (", "SyntaxError"),
        ("", "flash_attn_func"),
    ],
)
def test_a_broken_package_is_unavailable_with_its_own_error(install, name, source, told):
    install(name, source)
    found = BACKENDS[name].installation()
    assert told in found.problem
    assert found.version == "9.9"
    assert "reinstall" in found.remedy


def test_the_cute_folder_inside_flash2_is_not_flash4(install):
    install("flash2", WORKS)
    install("flash2", WORKS, "flash_attn/cute/__init__.py")
    assert "not installed" in BACKENDS["flash4"].installation().problem


def test_flash3_is_found_inside_its_package_too(install):
    install("flash3", WORKS, "flash_attn_3/flash_attn_interface.py")
    assert BACKENDS["flash3"].installation().problem is None


def test_a_flash3_that_cannot_return_lse_is_too_old(install):
    install("flash3", "def flash_attn_func(q, k, v, sm_margin=0): ...")
    assert "too old" in BACKENDS["flash3"].installation().problem


def test_flex_is_unavailable_when_triton_would_break_the_compiler(tmp_path, monkeypatch):
    (tmp_path / "triton.py").write_text("raise OSError('libcuda.so.1: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    assert "libcuda.so.1" in BACKENDS["flex"].installation().problem
