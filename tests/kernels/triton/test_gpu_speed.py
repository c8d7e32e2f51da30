"""The benchmarks of `make gpu-check`, at tiny sizes. Nothing here looks at a time."""

import json
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.engines import SMALL
from support.isolation import isolated

import attnpin
from attnpin.bench import timing
from attnpin.bench.gpu import __main__ as program
from attnpin.bench.gpu import kernels, measuring, models, sampling
from attnpin.bench.gpu.measuring import STRONGEST, Benchmark, Contest, as_it_is, gap
from attnpin.bench.work import OURS

SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
TINY = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.2,  # or the layers would add next to nothing to the embedding
}
OWN = {
    "dense": {"num_hidden_layers": 2},
    "experts": {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 16},
    "hybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 8},
}
FAMILIES = ["dense", "experts", pytest.param("hybrid", id="qwen3_5")]
DENSE_FIRST = [
    pytest.param("dense", marks=SLOW),
    pytest.param("experts", marks=EXHAUSTIVE),
    pytest.param("hybrid", marks=EXHAUSTIVE, id="qwen3_5"),
]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # SDPA's, on kernels it lacks


def shrink(patch, dtype=torch.float32):
    """In float32, which shows any slip, and on the CPU's kernels, which are quick."""
    patch.setattr(timing, "_FEWEST_ROUNDS", 1)
    patch.setattr(measuring, "_BUDGET_S", 0)
    patch.setattr(measuring, "gc", SimpleNamespace(collect=int))  # it would take most of the time
    patch.setattr(measuring, "DTYPE", dtype)
    patch.setattr(measuring, "POLICY", attnpin.Policy("native", invariant=True))
    for family, own in OWN.items():
        patch.setitem(models.SHAPES, family, models.SHAPES[family] | TINY | own)
    models._stock.cache_clear()


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    shrink(monkeypatch)
    with torch.compiler.set_stance("force_eager"):
        yield
    models._stock.cache_clear()


def installed(monkeypatch, name, **attributes):
    for package in {name, name.partition(".")[0]}:
        module = SimpleNamespace(__spec__=ModuleSpec(package, None), **attributes)
        monkeypatch.setitem(sys.modules, package, module)


def measured(benchmark, *sizes, **changes):
    row = {}
    benchmark = benchmark._replace(sizes=sizes or benchmark.sizes, calls=1, **changes)
    measuring.measure(benchmark, "cpu", row, lambda: json.dumps(row))
    assert "error" not in row
    return row


def timed(row):
    return [name for name, found in row["contenders"].items() if "milliseconds" in found]


@SLOW
@pytest.mark.parametrize("family", FAMILIES)
def test_each_decoding_step_gives_the_stock_models_logits(family):
    model = models.Model(family)
    row = measured(models.benchmarks(model)[0], model, 3, 9, tolerance=1e-4, profiled=False)
    assert timed(row) == [OURS, "hand-written, flash sdpa"]
    assert "failure" in row["contenders"]["hand-written, cudnn"]


@pytest.mark.parametrize("family", DENSE_FIRST)
def test_each_training_step_gives_the_stock_models_gradient(family, monkeypatch):
    model = models.Model(family)
    module = sys.modules[type(model.stock(torch.device("cpu"))).__module__]
    rotary, calls = module.apply_rotary_pos_emb, []

    def apply(model):
        module.apply_rotary_pos_emb = lambda *x: calls.append(1) or rotary(*x)

    names = (f"apply_liger_kernel_to_{name}" for name in ("qwen3", "qwen3_moe", "qwen3_5"))
    installed(monkeypatch, "liger_kernel.transformers", **dict.fromkeys(names, apply))
    row = measured(models.benchmarks(model)[-1], model, 2, 7, tolerance=1e-3, profiled=False)
    assert timed(row) == [OURS, models.EAGER, models.COMPILED, "liger"]
    assert calls
    assert module.apply_rotary_pos_emb is rotary


@pytest.mark.parametrize("family", DENSE_FIRST)
def test_each_sampler_reports_the_stock_models_logprobs(family, monkeypatch):
    monkeypatch.setattr(sampling, "find_spec", lambda name: None)
    model = models.Model(family)
    (benchmark,) = sampling.benchmarks(model)
    row = measured(benchmark, model, 2, 5, 3, True, tolerance=1e-4)
    assert timed(row) == [OURS, models.EAGER, models.COMPILED]


@EXHAUSTIVE
@isolated
def test_so_does_vllm():
    """With the plug-in, since nothing else runs this wheel on a CPU."""
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        wanted = ("max_model_len", "max_num_seqs", "block_size", "kv_cache_memory_bytes")
        patch.setattr(
            sampling, "VLLM_SETTINGS", {x: SMALL[x] for x in wanted} | {"dtype": "float32"}
        )
        model = models.Model("dense")
        for benchmark in sampling.benchmarks(model)[:2]:
            row = measured(benchmark, model, 2, 5, 3, False, tolerance=1e-4)
            assert timed(row) == [OURS, sampling.VLLM]


@EXHAUSTIVE
@pytest.mark.parametrize("family", FAMILIES)
def test_the_peers_compile_whole_in_bfloat16(family, monkeypatch):
    shrink(monkeypatch, torch.bfloat16)
    model = models.Model(family)
    with torch.compiler.set_stance("default"):
        decoding, *_, training = models.benchmarks(model)
        assert "hand-written, flash sdpa" in timed(measured(decoding, model, 3, 9))
        assert models.COMPILED in timed(measured(training, model, 2, 8))


def kernel_benchmarks():
    kinds = {(each.contest, each.sizes[-1] is True): each for each in kernels.BENCHMARKS}
    return [pytest.param(each, id=each.name) for each in kinds.values()]


@SLOW
@pytest.mark.parametrize("work", kernel_benchmarks())
def test_each_kernel_and_its_peers_give_the_right_result(interpreter, work, monkeypatch):
    """The operators are the CPU's here, which are quicker than the interpreter."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule as rule

    monkeypatch.setattr(measuring, "DTYPE", torch.bfloat16)
    installed(monkeypatch, "fla.ops.gated_delta_rule", chunk_gated_delta_rule=rule)
    sizes = (min(size, 1 + (size > 99)) if size < 1000 else 9 for size in work.sizes)
    row = measured(work, *sizes, profiled=False)
    assert not [
        x for x, found in row["contenders"].items() if "failure" in found and "cudnn" not in x
    ]
    assert len(row["verdicts"]) == 1


RIGHT = torch.arange(3.0)


def contest_of(**runs):
    contenders = {name: as_it_is(run) for name, run in runs.items()}
    return Benchmark(
        "work", {STRONGEST: 0.5}, lambda _: Contest(contenders, partial(gap, expected=RIGHT)), ()
    )


def fails(error):
    raise error


def test_a_wrong_or_broken_peer_gets_no_time():
    benchmark = contest_of(**{OURS: RIGHT.clone}, wrong=RIGHT.neg, broken=partial(fails, OSError()))
    row = measured(benchmark, profiled=False)
    assert (timed(row), row["verdicts"]) == ([OURS], [])
    assert "away from the right one" in row["contenders"]["wrong"]["failure"]


@pytest.mark.parametrize(
    ("ours", "status"),
    [
        (RIGHT.neg, 1),
        (partial(torch.full_like, RIGHT, torch.nan), 1),
        (partial(fails, torch.OutOfMemoryError()), 0),
    ],
)
def test_a_wrong_result_of_ours_fails_the_suite(monkeypatch, tmp_path, ours, status):
    monkeypatch.setattr(kernels, "BENCHMARKS", [contest_of(**{OURS: ours}, peer=RIGHT.clone)])
    assert program.main(["kernels", str(tmp_path / "found")], "cpu") == status
    (row,) = json.loads((tmp_path / "found").read_text())["benchmarks"]
    assert (timed(row), bool(row["error"])) == ([], True)


@SLOW
def test_an_interrupted_suite_leaves_a_report_of_what_it_found(monkeypatch, tmp_path):
    runs = {OURS: RIGHT.clone, "quick": RIGHT.abs, "slow": partial(fails, KeyboardInterrupt())}
    benchmark = contest_of(**runs)._replace(targets={STRONGEST: 1e-9})
    monkeypatch.setattr(kernels, "BENCHMARKS", [benchmark])
    with pytest.raises(KeyboardInterrupt):
        program.main(["kernels", str(tmp_path / "found")], "cpu")
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "scripts" / "gpu_check")
    with mock.patch.dict(sys.modules):
        from reporting import Report, Result

    details = json.loads((tmp_path / "found").read_text())
    Report(tmp_path, 0.0, partial=True).add(Result("speed", "timed out", 1.0, "", details))
    text = (tmp_path / "report.md").read_text()
    assert all(words in text for words in ("(undecided)", "Time by kernel: work", "aten::abs"))


def test_warming_up_runs_everyone_on_a_shallow_model(monkeypatch):
    seen = []

    def benchmarks(model):
        return [contest_of(broken=partial(fails, OSError()), peer=partial(seen.append, model))]

    monkeypatch.setitem(program._FAMILY_SUITES, "steps", benchmarks)
    monkeypatch.setitem(models.SHAPES["experts"], "num_hidden_layers", 9)
    assert program.main(["experts-steps"], "cpu") == 0
    assert len(seen[0].stock(torch.device("cpu")).model.layers) == 2
    assert program.main(["expert"]) == 2


@pytest.mark.parametrize(
    ("ours", "met"),
    [
        ((1.0, 10), [True, True]),
        ((1.0, 15), [True, False]),
        ((2.0, 10), [True, False]),
        ((3.0, 10), [False, False]),
    ],
)
def test_a_training_step_is_held_to_two_speeds_and_to_memory(ours, met):
    figures = {OURS: ours, models.EAGER: (3.0, 20), models.COMPILED: (1.0, 12)}
    found = {name: {"milliseconds": ms, "peak_bytes": peak} for name, (ms, peak) in figures.items()}
    verdicts = measuring._verdicts(models.benchmarks(models.Model("dense"))[-1], found, True)
    assert [verdict["met"] for verdict in verdicts] == met


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Notes the calls to `torch.cuda`, each of which must name a real function."""
    calls = []

    @contextmanager
    def graph(_):
        calls.append("capture")
        yield

    monkeypatch.setattr(measuring, "_is_gpu", lambda device: True)
    stand_ins = {
        "set_sync_debug_mode": calls.append,
        "CUDAGraph": lambda: SimpleNamespace(replay=partial(calls.append, "replay")),
        "graph": graph,
        "memory_allocated": lambda: 100,
        "reset_peak_memory_stats": partial(calls.append, "reset"),
        "max_memory_allocated": lambda: 130,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return calls


def test_on_a_gpu_a_step_is_tried_for_waits_then_replayed(pretend_gpu):
    def step():
        pretend_gpu.append("step")
        return RIGHT

    assert measuring.graphed(step, RIGHT.device)() is RIGHT
    assert pretend_gpu == ["step", "error", "step", "default", "capture", "step", "replay"]


def test_on_a_gpu_memory_is_counted_from_before_the_set_up(pretend_gpu):
    contenders = dict.fromkeys((OURS, "engine"), partial(nullcontext, RIGHT.clone))
    contest = Contest(contenders, partial(gap, expected=RIGHT), reserving=("engine",))
    row = measured(Benchmark("work", {}, lambda _: contest, ()), profiled=False)
    assert [found.get("peak_bytes") for found in row["contenders"].values()] == [30, None]
