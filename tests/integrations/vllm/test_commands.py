import json
from contextlib import nullcontext
from unittest import mock

import pytest
from support.engines import engine, saved, trainers
from support.isolation import isolated
from typer.testing import CliRunner

from attnpin.cli.main import app

pytestmark = pytest.mark.slow


@isolated
def test_parity_samples_in_vllm(tmp_path):
    saved(tmp_path)
    (tmp_path / "prompts.txt").write_text("w5 w6 w7\nw8\n")
    arguments = ["parity", str(tmp_path), "--sampler", "vllm", "--new-tokens", "6"]
    arguments += ["--prompts", str(tmp_path / "prompts.txt")]
    # vLLM 0.24 would ask for a file descriptor, which the runner's output lacks.
    plain = mock.patch("vllm.distributed.parallel_state.suppress_stdout", nullcontext, create=True)
    invoke = plain(CliRunner().invoke)
    result = invoke(app, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["pinned"]["identical"] == report["pinned"]["tokens"] == 2 + 2 * 6
    assert report["stock"]["identical"] < 14
    result = invoke(app, arguments, catch_exceptions=False)
    assert "OK: pinned, every logprob has the same bits in vLLM" in result.stdout


def test_parity_refuses_a_sampler_that_it_cannot_run():
    for arguments, message in [(["vllm"], "needs a MODEL"), (["tgi", "x"], "is 'tgi'")]:
        result = CliRunner().invoke(app, ["parity", "--sampler", *arguments])
        assert result.exit_code == 2
        assert message in result.stderr


@isolated
def test_the_benchmarks_samplers_draw_as_many_tokens(tmp_path):
    from attnpin.bench.engine import samplers

    model = trainers(tmp_path)
    with engine(tmp_path) as llm:
        runs = samplers(llm, model, batch=2)
        assert {name: run() for name, run in runs.items()} == {"vLLM": 64, "rollout": 64}
