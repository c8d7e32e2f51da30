"""That `attnpin bench` compares like with like and reports it rightly. Nothing here is timed."""

import json
from dataclasses import replace

import pytest
import torch
from support.models import tiny
from typer.testing import CliRunner

from attnpin.bench import (
    dispatch,
    groups,
    linear,
    llama_cpp,
    machine,
    models,
    padding,
    recurrent,
    results,
    rl,
    timing,
)
from attnpin.bench.attention import GROUPS, QUICK
from attnpin.bench.memory import peak_bytes
from attnpin.bench.work import OURS, Work
from attnpin.cli.main import app

SMALL = replace(QUICK, lengths=(96,), dtypes=(torch.float32,), sparse_length=512, cached_keys=32)


def as_ours(tensor, like):
    """Peers put heads before tokens, and for decoding fold a group's heads into the queries."""
    return (tensor if like.ndim == 4 and like.shape[1] == 1 else tensor.transpose(1, 2)).reshape(
        like.shape
    )


@pytest.mark.parametrize("group", [name for name in GROUPS if name != "growth"])
def test_peers_compute_what_attnpin_computes(group):
    compared = 0
    for work in GROUPS[group](SMALL):
        found = {name: run() for name, run in work.contenders.items()}
        found = {name: x if isinstance(x, tuple) else (x,) for name, x in found.items()}
        ours = found.pop(OURS)
        for theirs in found.values():
            for a, b in zip(ours, theirs, strict=True):
                torch.testing.assert_close(a, as_ours(b, a), atol=1e-4, rtol=0)
                compared += 1
    assert compared


@pytest.mark.slow
@pytest.mark.parametrize("group", ["delta", "mamba2", "conv"])
def test_transformers_computes_what_the_recurrent_operators_do(group, monkeypatch):
    monkeypatch.setattr(recurrent, "HEADS", 2)
    works = list(groups.GROUPS[group](replace(SMALL, sparse_length=280, longest=70)))
    assert works
    for work in works:
        ours, theirs = (run() for run in work.contenders.values())
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3)


@pytest.mark.slow
def test_the_hybrid_model_does_the_same_work_pinned_and_stock():
    training = next(models.hybrid(replace(SMALL, sparse_length=32, narrowing=16)))
    pinned, stock = (run() for run in training.contenders.values())
    torch.testing.assert_close(pinned, stock, atol=1e-4, rtol=1e-3)


def test_the_padded_batch_is_half_padding_and_gives_the_packed_result():
    forward, *_ = padding.padding(replace(SMALL, sparse_length=64))
    padded, packed = (run() for run in forward.contenders.values())
    assert torch.equal(padded[padding.real_slots(16, "left")], packed)
    assert packed.numel() * 2 == padded.numel()


def test_dispatch_is_timed_without_a_kernel(monkeypatch):
    monkeypatch.setattr(dispatch, "CALLS", 2)
    for work in dispatch.dispatch(SMALL):
        assert len({run().data_ptr() for run in work.contenders.values()}) == 1  # q's own


def test_growth_compares_one_thread_with_all_and_restores_the_count():
    torch.set_num_threads(3)
    *_, decoding = GROUPS["growth"](replace(SMALL, longest=64))
    assert torch.equal(decoding.contenders[OURS](), decoding.contenders["1 thread"]())
    assert torch.get_num_threads() == 3


def test_stock_and_pinned_models_do_the_same_work(monkeypatch):
    monkeypatch.setattr(models, "PREFILL_TOKENS", 24)
    sampling, _, prefill, _ = models.model_work(tiny("llama"), (torch.float32,))
    assert torch.equal(sampling.contenders[OURS](), sampling.contenders["stock"]())
    pinned, stock = (run().logits for run in prefill.contenders.values())
    torch.testing.assert_close(pinned, stock, atol=1e-3, rtol=0)


def test_both_linear_layers_compute_the_same():
    work = next(linear.linear(replace(SMALL, narrowing=16)))
    ours, theirs = (run() for run in work.contenders.values())
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_an_rl_batch_ends_alike_on_both_sides_and_its_tokens_are_counted(monkeypatch):
    for name, value in {"PROMPT_LENGTHS": (5, 30), "MEDIAN_TOKENS": 6, "MOST_TOKENS": 24}.items():
        monkeypatch.setattr(rl, name, value)
    sampling, scoring = rl.rl_work(tiny("llama"))
    drawn, stock = (run() for run in sampling.contenders.values())
    lengths = rl.completion_lengths(16)
    assert torch.equal(drawn.completion_mask.sum(1), lengths)
    assert stock.shape == drawn.input_ids.shape
    needed = 35 + int((lengths - 1).sum())
    assert needed <= sampling.tokens_run_over_needed * needed < 16 * (30 + 23) / 2
    assert 0.9 <= scoring.tokens_run_over_needed <= 1.1
    ours, theirs = (run() for run in scoring.contenders.values())
    scored = ours[:, 30:] != 0
    torch.testing.assert_close(ours[:, 30:][scored], theirs[scored], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_llama_cpp_samples_the_same_tokens(monkeypatch):
    model = tiny("llama")
    if reason := llama_cpp.objection(model.config):
        pytest.skip(reason)
    monkeypatch.setattr(llama_cpp, "BATCHES", (2,))
    monkeypatch.setattr(llama_cpp, "NEW_TOKENS", 3)
    for work in llama_cpp.llama_cpp_work(model, (torch.float32,)):
        drawn, (theirs, _) = (run() for run in work.contenders.values())
        assert torch.equal(drawn.input_ids[:, -3:], theirs)


def test_a_slow_contender_is_run_less(monkeypatch):
    monkeypatch.setattr(timing, "seconds", lambda run: run())
    found = timing.interleave({"fast": lambda: 0.1, "slow": lambda: 2.0, "slower": lambda: 30.0}, 0)
    assert [each.rounds for each in found.values()] == [5, 2, 1]


def test_contenders_take_turns():
    order = []
    found = timing.interleave({name: lambda name=name: order.append(name) for name in "ab"}, 0)
    assert "".join(order) == "ab" + "ab" + "ba" + "ab" + "ba" + "ab"
    assert found["a"].rounds == 5


def test_ratios_are_against_the_fastest_peer_and_the_machine(monkeypatch):
    monkeypatch.setattr(timing, "seconds", lambda run: run())
    monkeypatch.setattr(machine, "fma_peak", lambda: machine.Limit("peak", lambda: 0.5, 50e9))
    work = Work(
        "g", "c", {OURS: lambda: 2.0, "slow": lambda: 8.0, "fast": lambda: 3.0}, flops=150e9
    )
    result = results.measure(work, 0)
    assert (result.fastest_peer, result.speedup, result.speedups["slow"]) == ("fast", 1.5, 4)
    assert result.contenders[OURS].share_of_limit == 0.75


def test_peak_memory_sees_what_a_run_frees_again():
    peak = peak_bytes(lambda: torch.ones(2**25).sum())
    if peak is None:
        pytest.skip("this system does not report peak memory")
    assert 120 * 2**20 < peak < 160 * 2**20


@pytest.mark.slow
def test_the_command_prints_json_or_a_table_and_draws(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_STREAMED_FLOATS", 2**20)
    arguments = ["bench", "--quick", "--only", "Window"]
    report = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert [each["fastest_peer"] for each in report["results"]] == ["sdpa loop"] * 2
    assert report["machine"]["threads"] == torch.get_num_threads()
    printed = CliRunner().invoke(app, [*arguments, "--plot", str(tmp_path / "plot.png")]).stdout
    assert "window of 256: geometric mean" in printed
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only", "casual"], "Choose among causal"),
        (["--only", "model"], "Add --model"),
        (["--plot", "plot.txt"], ".png"),
        (["--plot", "nowhere/plot.png"], "folder that exists"),
        (["--model", "./nowhere"], "not a folder"),
    ],
)
def test_mistakes_are_explained_before_anything_is_timed(arguments, words):
    result = CliRunner().invoke(app, ["bench", *arguments])
    assert result.exit_code == 2
    assert words in result.stderr
