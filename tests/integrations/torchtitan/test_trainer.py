"""torchtitan's own `Trainer`, over gloo. Each list of scenarios is one launch."""

import re

import pytest
from support import titan_jobs as jobs
from support.meshes import Launch, each, launch_of, on, torchrun

NO_SEQUENCE = "--parallelism.no-enable_sequence_parallel"
INTERLEAVED = "--parallelism.pipeline_parallel_schedule=Interleaved1F1B"
FULL, NONE = "activation-checkpoint:full", "activation-checkpoint:none"


def step(ranks, family, degrees, dtype="float32", *more):
    keywords = {"family": family, "degrees": degrees, "dtype": dtype, "more": " ".join(more)}
    return on(f"dp{ranks}", jobs.takes_a_step, **keywords)


QUICK = [
    step(2, "qwen3_moe", "tp2"),
    step(2, "qwen3_moe", "cp2 ep2", "bfloat16"),
]
MORE = [
    step(4, "llama3", "dp4"),
    step(4, "llama3", "dp2 tp2", "bfloat16", FULL),
    step(4, "llama3", "tp2 cp2", "float32", NO_SEQUENCE, NONE),
    step(4, "llama3", "cp4"),
    step(4, "llama3", "pp2 tp2"),
    step(4, "qwen3", "re2 dp2", "bfloat16"),
    step(4, "qwen3", "dp2 tp2", "float32", "--training.global_batch_size=8"),
    step(4, "qwen3", "tp2 cp2", "bfloat16", FULL),
    step(4, "qwen3", "dp2 cp2", "bfloat16", "--training.dtype=bfloat16"),
    step(4, "qwen3_moe", "dp4"),
    step(4, "qwen3_moe", "dp4 ep4", "float32", FULL),
    step(4, "qwen3_moe", "dp2 tp2", "bfloat16", NO_SEQUENCE),
    step(4, "qwen3_moe", "dp2 tp2 ep2", "float32", NO_SEQUENCE),
    step(4, "qwen3_moe", "tp2 cp2 ep4", "bfloat16"),
    step(4, "qwen3_moe", "re2 cp2 ep2", "float32", NONE),
    step(
        4,
        "qwen3_moe",
        "pp2 cp2 ep2",
        "float32",
        INTERLEAVED,
    ),
    on("dp4", jobs.resumes, family="qwen3_moe", degrees="dp2 tp2 ep2", other="cp2 tp2"),
    on("dp4", jobs.resumes, family="qwen3", degrees="tp2 cp2", other="dp4"),
    on("dp4", jobs.takes_over_from_stock, family="llama3", degrees="dp2 tp2"),
    on("dp4", jobs.takes_over_from_stock, family="qwen3_moe", degrees="dp4 ep2"),
    on("dp4", jobs.refuses_settings),
    on("dp4", jobs.two_models_with_idle_ranks, degrees="dp2 tp2 ep4", more=NO_SEQUENCE),
    on("dp4", jobs.exchanges_safetensors, family="llama3", degrees="dp2 tp2"),
    on("dp4", jobs.exchanges_safetensors, family="qwen3_moe", degrees="dp2 tp2"),
    on("dp4", jobs.exchanges_safetensors, family="qwen3_moe", degrees="tp2 cp2 ep2"),
]
UNEVEN = [step(3, "qwen3", "cp3", "float32", "--training.seq_len=36")]  # 8 heads, 2 for keys


quick = launch_of(2, __file__, "QUICK")
more = launch_of(4, __file__, "MORE")


@pytest.mark.slow
@each(QUICK)
def test_on_two_ranks(quick, scenario):
    quick.check(scenario)


@pytest.mark.exhaustive
@each(MORE)
def test_on_four_ranks(more, scenario):
    more.check(scenario)


@pytest.mark.exhaustive
def test_on_three_ranks(tmp_path):
    Launch(3, __file__, "UNEVEN", tmp_path).check(*UNEVEN)


def losses_from_command(ranks, folder, *arguments):
    """Of each step, by `torchtitan.train`."""
    data = jobs.data_in(folder)
    validation = [
        f"--validator.dataloader.{x}" for x in ("dataset=c4_test", data[1].split(".", 1)[1])
    ]
    common = f"""--dump_folder={folder} --training.steps=3 --training.seq_len=32 --debug.seed=0
        --training.local_batch_size=2 --metrics.disable_color_printing --checkpoint.enable
        --validator.enable --validator.freq=3 --validator.steps=1""".split()
    command = ["-m", "support.titan_cpu", *common, *data, *validation, *arguments]
    done = torchrun(ranks, *command, HF_DATASETS_CACHE=str(folder / "cache"))
    assert done.returncode == 0, done.stderr[-4000:]
    assert "validate step:  3" in done.stdout
    return dict(re.findall(r"- step: +(\d+) +loss: +([\d.]+)", done.stdout))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("module", "config", "degrees"),
    [
        ("attnpin.integrations.torchtitan", "llama3_debugmodel", ["tensor"]),
        ("attnpin.integrations.torchtitan", "qwen3_debugmodel", ["context"]),
        ("support.titan_jobs", "qwen3_moe", ["tensor", "expert"]),
    ],
)
def test_its_command_trains_validates_and_resumes(tmp_path, module, config, degrees):
    arguments = ["--module", module, "--config", config, "--checkpoint.interval=2"]
    arguments += [f"--parallelism.{name}_parallel_degree=2" for name in degrees]
    first = losses_from_command(2, tmp_path, *arguments)
    assert list(first) == ["1", "2", "3"]
    resuming = ["--checkpoint.load_step=2", "--checkpoint.load_only"]
    assert losses_from_command(2, tmp_path, *arguments, *resuming) == {"3": first["3"]}
