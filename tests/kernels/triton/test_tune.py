"""`attnpin tune`, in the interpreter, with a timer that favours deep pipelines."""

import json
from contextlib import nullcontext

import pytest
import torch
import triton
from support import models, tensor_core
from support.graphs import captures
from support.guarantee import same_bits
from torch.nn.attention import SDPBackend
from triton.runtime.jit import JITFunction
from typer.testing import CliRunner

import attnpin
from attnpin.bench.tuning import search, shapes, trials
from attnpin.bench.tuning.shapes import Heads, Shapes, Weight
from attnpin.cli import doctor
from attnpin.cli import tune as command
from attnpin.cli.main import app
from attnpin.kernels.triton import launch, primitives, tuned
from attnpin.ops import devices

HALF, CPU = torch.bfloat16, torch.device("cpu")
ONE_WEIGHT = Shapes((Weight(64, 16),), ())
PEER_SECONDS = 5e-5
stock_seconds = search.seconds


def launched(run):
    """The options of each kernel that `run` would start."""
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", lambda *_, **named: seen.append(named))
        run()
    return seen


def seconds(run, device):
    stages = sum(options.get("num_stages", 0) for options in launched(run))
    return 1e-3 / stages if stages else PEER_SECONDS


@pytest.fixture
def tune(interpreter, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tuned, "_loaded", {})
    monkeypatch.setattr(command, "_usable_gpu", lambda *_: CPU)
    monkeypatch.setattr(search, "seconds", seconds)
    monkeypatch.setattr(shapes, "QWEN3_1_7B", ONE_WEIGHT)
    monkeypatch.setattr(trials, "PEER_ATTENTION", SDPBackend.MATH)
    sizes = {"MOST_ROWS": 16, "MOST_GROUPED_ROWS": 16, "PREFILL": (1, 32), "DECODE": (1, 32)}
    for name, value in sizes.items():
        monkeypatch.setattr(trials, name, value)
    return run


def run(*arguments, status=0):
    result = CliRunner().invoke(app, ["tune", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def only_result(tune):
    (result,) = json.loads(tune("--json").stdout)["results"]
    return result


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is one")
def test_without_a_gpu_it_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    result = run("no/such-model", status=2)
    assert result.stderr.startswith("error: tune needs an NVIDIA GPU")
    assert not result.stdout
    assert not list(tmp_path.iterdir())


def test_the_fastest_tile_is_kept_and_a_later_process_launches_it(tune, monkeypatch):
    monkeypatch.setattr(shapes, "QWEN3_1_7B", Shapes((Weight(64, 16), Weight(64, 192)), ()))
    monkeypatch.setattr(trials, "_PRODUCT_TILES", 4)
    monkeypatch.setattr(search, "seconds", lambda run, _: 1e-7 / seconds(run, _))  # now shallow
    result = json.loads(tune("--json").stdout)["results"][1]
    assert result["work"] == "linear bfloat16 64 to 192 NK, 16 rows"
    assert result["winner"] == min(result["seconds"], key=result["seconds"].get)
    assert result["winner"] != result["default"]
    x, weight = torch.randn(3, 64, dtype=HALF), torch.randn(192, 64, dtype=HALF)
    (options,) = launched(lambda: primitives.linear(x, weight, None))
    tile = options["TILE"]._make(field.value for field in options["TILE"])
    assert str(tile) == result["winner"]
    found = primitives.linear(x, weight, None)
    with tuned.trying(launch.gpu(CPU), {}):
        assert same_bits(primitives.linear(x, weight, None), found)
    assert doctor._tuning(torch.device("cuda"))["kernels"] == 2


def test_the_table_puts_each_kernel_beside_its_peer(tune):
    result = tune()
    (row,) = [line.split() for line in result.stdout.splitlines() if line.startswith("linear")]
    assert row[-5:] == ["166.7", "166.7", "cuBLAS", "50.0", "0.30"]
    assert (
        f"0 of 1 kernels have a faster tile. Kept in {tuned.path(launch.gpu(CPU))}" in result.stdout
    )
    assert result.stderr == "... 1/1 linear bfloat16 64 to 16 NK, 16 rows\n"


def test_a_terminal_gets_a_bar(tune, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(trials, "_PRODUCT_TILES", 1)
    result = tune("--json")
    assert "━━" in result.stderr
    assert json.loads(result.stdout)["results"]


def test_a_gain_that_may_be_noise_is_not_taken(tune, monkeypatch):
    times = iter([1.0, 0.99, 1.0])
    monkeypatch.setattr(trials, "_PRODUCT_TILES", 2)
    monkeypatch.setattr(search, "seconds", lambda *_: next(times))
    result = only_result(tune)
    assert result["winner"] == result["default"]


@pytest.fixture
def one_more_bit(monkeypatch):
    """Makes the tensor cores keep it in the launches whose options `chosen` accepts."""

    def install(chosen):
        stock = JITFunction.run

        def run(*arguments, **options):
            with monkeypatch.context() as patch:
                if chosen(options):
                    patch.setattr(tensor_core, "HOPPER", tensor_core.TensorCore(16, 26))
                stock(*arguments, **options)

        monkeypatch.setattr(JITFunction, "run", run)

    return install


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_the_fastest_tile_is_dropped_if_its_sums_differ(tune, one_more_bit, dtype, monkeypatch):
    def is_odd(options):
        return options["num_warps"] == 2

    monkeypatch.setattr(trials, "_PRODUCT_TILES", 4)
    monkeypatch.setattr(search, "seconds", lambda run, _: 2 - any(map(is_odd, launched(run))))
    assert "w2" in json.loads(tune("--json", "--dtype", dtype).stdout)["results"][0]["winner"]
    one_more_bit(is_odd)
    assert "w2 s6 for linear" in tune("--dtype", dtype).stdout.partition("Dropped")[2]
    assert "w2" not in tuned.path(launch.gpu(CPU)).read_text()


def test_defaults_that_disagree_fail_the_command(tune, one_more_bit):
    one_more_bit(lambda options: options["TILE"].swapped.value)
    assert "depend on its batch" in tune(status=1).stderr
    assert not tuned.path(launch.gpu(CPU)).exists()


@pytest.mark.parametrize(
    "work",
    [
        pytest.param("decode", marks=pytest.mark.slow),
        *(
            pytest.param(work, marks=pytest.mark.exhaustive)
            for work in ("prefill", "query gradient", "key gradient", "grouped", "outer")
        ),
    ],
)
def test_each_kind_of_trial_reaches_its_kernel_and_sees_its_sums(
    tune, one_more_bit, work, monkeypatch
):
    monkeypatch.setattr(trials, "PREFILL", (2, 160 if work == "prefill" else 32))
    monkeypatch.setattr(trials, "DECODE", (2, 32))
    for name in ("FEWEST_ROWS", "MOST_GROUPED_ROWS", "FEWEST_TRAINING_ROWS"):
        monkeypatch.setattr(trials, name, 64)
    found = trials.trials(Shapes((Weight(64, 16, True, 2),), (Heads(1, 1, 16, 16),)), CPU, HALF)
    trial = next(trial for trial in found if work in trial.work)
    trial = trial._replace(tiles=trial.tiles[:2], defaults=set())
    runs, gpu = trial.prepare(), launch.gpu(CPU)
    with tuned.trying(gpu, {}):
        usual = launched(runs.ours)
    assert not search.search(trial, CPU).dropped
    if trial.peer == "cuDNN":
        ours, theirs = runs.ours().float(), runs.peer().float()
        assert (ours - theirs).norm() < 0.02 * theirs.norm()
    one_more_bit(lambda options: options not in usual)
    assert list(search.search(trial, CPU).dropped) == trial.tiles[1:]


def test_a_tile_that_does_not_fit_is_dropped(tune, monkeypatch):
    stock = JITFunction.run

    def run(*arguments, **options):
        if options["num_warps"] == 2:
            raise triton.OutOfResources(2, 1, "shared memory")
        stock(*arguments, **options)

    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(trials, "_PRODUCT_TILES", 4)
    (reason,) = only_result(tune)["dropped"].values()
    assert "can't run here: out of resource: shared memory" in reason


def test_what_time_or_memory_leave_out_is_reported(tune, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    assert "1 kernels were not tuned: out of time" in tune("--minutes", 1e-12).stdout
    monkeypatch.setattr(trials, "_factors", too_large)
    assert list(json.loads(tune("--json").stdout)["skipped"].values()) == ["out of memory"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--minutes", "0"], "--minutes is 0.0"),
        (["--minutes", "nan"], "--minutes is nan"),
        (["--dtype", "int8"], "--dtype is 'int8'"),
        (["./absent"], "not a folder"),
    ],
    ids=str,
)
def test_a_mistake_gets_status_2(tune, arguments, message):
    assert message in tune(*arguments, status=2).stderr


def test_the_timer_replays_a_graph(monkeypatch):
    calls = []
    monkeypatch.setattr(triton.testing, "do_bench", lambda timed, **_: (timed(), 2.0)[1])
    with captures(nullcontext):
        assert stock_seconds(lambda: calls.append(1) or torch.ones(1), CPU) == 2e-3
    assert len(calls) == 2  # to load the kernels, and to capture them


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("gpt_oss", marks=pytest.mark.slow),
        *(
            pytest.param(x, marks=pytest.mark.exhaustive)
            for x in ("gpt2", "deepseek_v3", "qwen3_moe", "gpt_neox")
        ),
    ],
)
def test_a_config_gives_the_works_that_the_model_asks_for(tune, family, tmp_path, monkeypatch):
    model = models.tiny(family, HALF)
    model.config.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(trials, "FEWEST_TRAINING_ROWS", 16)
    found = shapes.of_model(command._without_weights(str(tmp_path / "model")))
    listed = {trial.work for trial in trials.trials(found, CPU, HALF)}
    asked = set()
    monkeypatch.setattr(devices, "primitives", lambda x: primitives)
    monkeypatch.setattr(attnpin.ops.products, "_is_for_cublas", lambda x: x.dtype == HALF)
    monkeypatch.setattr(tuned.Choices, "chosen", lambda x, _: asked.add(x.work) or x.default)
    attnpin.pin(model, attnpin.Policy("triton", invariant=True))
    for name, parameter in model.named_parameters():  # sums of columns keep the default tile
        parameter.requires_grad_(parameter.ndim > 1 and "bias" not in name)
    launched(lambda: model(torch.tensor([[3, 4]])).logits.sum().backward())
    assert listed >= {work for work in asked if "bfloat16" in work}
    assert len(listed - asked) == 2 * (family == "deepseek_v3")  # whose router is float32


@pytest.mark.exhaustive
def test_a_tuned_process_passes_an_untuned_lock(tune, tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "num_experts": 3, "num_attention_heads": 2}
    model = models.tiny("qwen3_moe", HALF, **sizes)
    model.config.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(devices, "primitives", lambda x: primitives)
    attnpin.pin(model, attnpin.Policy("triton", invariant=True))
    attnpin.write_lock(model, tmp_path / "lock.json")
    untuned = launched(lambda: model(torch.ones(1, 136, dtype=torch.long)))
    # The lock's 136 tokens are 256 rows, and 512 for the experts.
    for name, rows in {"FEWEST_ROWS": 256, "MOST_ROWS": 256, "MOST_GROUPED_ROWS": 512}.items():
        monkeypatch.setattr(trials, name, rows)
    monkeypatch.setattr(trials, "_PRODUCT_TILES", 3)
    report = json.loads(tune(tmp_path / "model", "--json").stdout)
    assert not report["skipped"]
    assert all(x["peer_seconds"] and not x["dropped"] for x in report["results"])
    monkeypatch.setattr(tuned, "_loaded", {})
    assert launched(lambda: model(torch.ones(1, 136, dtype=torch.long))) != untuned
    attnpin.pin(attnpin.unpin(model), lock=tmp_path / "lock.json")
