"""SGLang swallows a plug-in's exceptions. None may leave its stock model serving."""

import os
import subprocess
import sys
from unittest import mock

import pytest
from support.engines import trainers
from support.sglang_engines import VARIABLES, engine, forked, is_exact, needs_sglang

import attnpin_sglang
from attnpin.integrations.sglang import update_weights


def test_without_the_variable_the_entry_point_imports_nothing():
    code = "import attnpin_sglang, sys; attnpin_sglang.register(); print(*sys.modules)"
    variables = os.environ | {"ATTNPIN_SGLANG": "0"}
    found = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).split()
    assert "attnpin_sglang" in found
    assert not {"attnpin", "sglang", "torch"} & set(found)


@pytest.mark.parametrize(
    ("value", "version", "cause"),
    [
        ("2", "1.0.1", "Set it to 1 or 0"),
        ("1", "0.5.12", "only with SGLang 1.0.1, and this is 0.5"),
    ],
)
def test_what_it_refuses_is_no_exception(monkeypatch, value, version, cause):
    monkeypatch.setenv("ATTNPIN_SGLANG", value)
    monkeypatch.setitem(sys.modules, "sglang", mock.Mock(__version__=version))
    with pytest.raises(SystemExit, match=cause):
        attnpin_sglang.register()


@forked
def test_a_patch_that_finds_nothing_stops_the_engine(tmp_path):
    from sglang.srt.layers import logprob_processor

    trainers(tmp_path)
    del logprob_processor.compute_row_log_normalizer
    for _ in range(2):  # SGLang loads its plug-ins only once
        with pytest.raises(SystemExit, match=r"plug-in failed.*normalizer"), engine(tmp_path):
            pass


ONLY_THE_PARENT = """
import os, sys
from sglang import Engine
from sglang.srt.plugins import load_plugins

load_plugins()
del os.environ["ATTNPIN_SGLANG"]
Engine(model_path=sys.argv[1], skip_tokenizer_init=True, max_total_tokens=256)
print("serving")
"""


@needs_sglang
def test_a_scheduler_without_the_plugin_does_not_start(tmp_path):
    trainers(tmp_path)
    command = [sys.executable, "-c", ONLY_THE_PARENT, tmp_path]
    done = subprocess.run(command, env=os.environ | VARIABLES, capture_output=True, text=True)
    assert "serving" not in done.stdout
    assert "Scheduler hit an exception" in done.stderr
    assert "attnpin" in done.stderr.partition("Scheduler hit")[2].rpartition("Error: ")[2].lower()


@forked
def test_without_the_variable_sglang_is_stock_and_takes_no_update(tmp_path):
    del os.environ["ATTNPIN_SGLANG"]
    model = trainers(tmp_path)
    stock = {"attention_backend": "torch_native", "disable_overlap_schedule": True}
    with engine(tmp_path, dtype="float32", grammar_backend="none", **stock) as started:
        assert "attnpin.integrations.sglang.plugin" not in sys.modules
        assert not is_exact(started, model)
        with pytest.raises(ValueError, match="without attnpin's plug-in"):
            update_weights(started, model)
