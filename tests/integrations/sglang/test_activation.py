"""SGLang swallows a plug-in's exceptions. None may leave its stock model serving."""

import os
import subprocess
import sys
from unittest import mock

import pytest
from support.engines import trainers
from support.sglang_engines import engine, forked, is_exact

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


@forked
def test_a_scheduler_without_the_plugin_does_not_start(tmp_path):
    from sglang.srt.configs import model_config_parser_registry as parsers
    from sglang.srt.managers import scheduler

    trainers(tmp_path)
    scheduler.load_plugins = lambda: parsers._MODEL_CONFIG_PARSER_REGISTRY.pop("attnpin")
    with pytest.raises(RuntimeError), engine(tmp_path):
        pass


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
