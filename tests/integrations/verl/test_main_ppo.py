"""verl's own `main_ppo`, with Ray and vLLM, on two ranks. `make test-verl` runs these."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
from support import verl
from support.verl import ACTOR, MODEL, ROLLOUT

from attnpin.integrations.verl.cpu.launching import main_ppo

pytestmark = [verl.needs_verl, pytest.mark.exhaustive]

TASK = Path(verl.__file__).with_name("verl_task.py")
DIFFERENCE = "training/rollout_probs_diff_max"
SHORT = (
    "algorithm.adv_estimator=grpo",
    "data.train_batch_size=4",
    "data.max_prompt_length=64",
    "data.max_response_length=24",
    f"reward.custom_reward_function.path={TASK}",
    f"{ACTOR}.ppo_mini_batch_size=2",
    f"{ACTOR}.ppo_max_token_len_per_gpu=96",
    f"{ACTOR}.optim.lr=0.003",
    f"{ROLLOUT}.n=3",
    f"{ROLLOUT}.temperature=0.8",
    f"{ROLLOUT}.max_num_seqs=8",
    f"{ROLLOUT}.max_num_batched_tokens=32",
    f"+{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes={2**24}",
    "trainer.logger=[file]",
    "trainer.val_before_train=False",
    "trainer.total_training_steps=3",
)


def run(folder, *overrides, family="llama", on="1", **changes):
    """What verl logged, by step."""
    model, data, log = (
        verl.checkpoint(folder / "model", family, **changes),
        folder / "q.parquet",
        folder / "log",
    )
    prompts = [[{"role": "user", "content": "Say " + "ab" * n}] for n in range(12)]
    rows = {
        "prompt": prompts,
        "data_source": "letters",
        "reward_model": [{"ground_truth": ""}] * 12,
    }
    pandas.DataFrame(rows).to_parquet(data)
    files = f"data.train_files={data}", f"data.val_files={data}", f"hydra.run.dir={folder}"
    paths = f"{MODEL}.path={model}", f"critic.model.path={model}"
    variables = {"ATTNPIN_VERL": on, "VERL_FILE_LOGGER_PATH": str(log), "HF_HUB_OFFLINE": "1"}
    variables["HF_DATASETS_CACHE"] = variables["VLLM_CACHE_ROOT"] = str(folder / "cache")
    with (folder / "output").open("w") as output:
        given = [*verl.LEAST, *SHORT, *files, *paths, *overrides]
        done = main_ppo(
            given, variables, cwd=folder, stdout=output, stderr=subprocess.STDOUT, timeout=1500
        )
    assert done.returncode == 0, (folder / "output").read_text()[-6000:]
    return {line["step"]: line["data"] for line in map(json.loads, log.read_text().splitlines())}


def assert_exact(log, steps=(1, 2, 3)):
    for step in steps:
        assert log[step]["attnpin/compared"] > 0
        assert log[step]["attnpin/identical"] == 1
        assert log[step]["actor/grad_norm"] > 0


PPO = (
    "algorithm.adv_estimator=gae",
    f"{ACTOR}.use_kl_loss=True",
    "algorithm.use_kl_in_reward=True",
    f"{ACTOR}.entropy_coeff=0.01",
    f"{MODEL}.use_fused_kernels=True",
    f"+{MODEL}.override_config.rms_norm_eps=0.001",
    f"{ROLLOUT}.val_kwargs={{top_p:0.7,temperature:1,do_sample:True}}",
    "trainer.test_freq=2",
)


def test_ppo_with_a_reference_and_a_split_sampler_that_sleeps(tmp_path):
    log = run(tmp_path, *PPO)
    assert_exact(log)
    assert [log[step][DIFFERENCE] for step in (1, 2, 3)] == [0, 0, 0]
    assert log[1]["actor/reward_kl_penalty"] == 0 != log[3]["actor/reward_kl_penalty"]
    assert log[3]["critic/grad_norm"] > 0
    assert "val-core/letters/acc/mean@1" in log[2]


def test_grpo_with_lora_experts_and_tools_on_two_replicas_without_recomputing(tmp_path):
    log = run(
        tmp_path,
        f"{MODEL}.lora_rank=4",
        f"{ACTOR}.use_kl_loss=True",
        f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp32",
        f"{ROLLOUT}.dtype=float32",
        f"{ROLLOUT}.tensor_model_parallel_size=1",
        f"{ROLLOUT}.agent.default_agent_loop=tool_agent",
        f"{ROLLOUT}.multi_turn={{enable:True,format:always,max_assistant_turns:3}}",
        f"{ROLLOUT}.multi_turn.function_tool_path={TASK.with_name('verl_tool.py')}",
        "data.max_response_length=48",
        f"{ACTOR}.ppo_max_token_len_per_gpu=192",
        "algorithm.rollout_correction.bypass_mode=True",
        family="qwen3_moe",
    )
    assert_exact(log)
    assert log[3]["training/num_turns/max"] > 2
    assert "actor/entropy" not in log[3]  # which the recomputation logs


def test_stale_samples_are_no_mismatch(tmp_path):
    whole_pages = f"{ROLLOUT}.max_num_batched_tokens=64"  # each is sized to hold a state
    log = run(tmp_path, "trainer.v1.trainer_mode=colocate_async", whole_pages, family="qwen3_next")
    assert_exact(log, [1])
    assert log[3]["training/off_policy/trajectory_staleness_worst/max"] > 0
    assert log[3][DIFFERENCE] > 0


def test_without_the_variable_the_logprobs_differ(tmp_path):
    """vLLM has our plug-in even so, since it runs on no CPU without."""
    stock = f"+{MODEL}.override_config.attn_implementation=sdpa"
    eager = f"{ACTOR}.fsdp_config.use_torch_compile=False"
    log = run(tmp_path, stock, eager, on="0", vocab_size=len(verl.TOKENS))
    assert all(0 < log[step][DIFFERENCE] < 0.05 for step in (1, 2, 3))
    assert "attnpin/identical" not in log[1]


def test_a_reproducible_run_on_two_ranks_goes_on_alike_when_resumed_on_one(tmp_path):
    given = "algorithm.adv_estimator=gae", "+attnpin.reproducible=True", "data.seed=1"
    ulysses = "critic.fsdp.ulysses_sequence_parallel_size=2"
    two = run(tmp_path, *given, ulysses, "trainer.save_freq=1", "trainer.default_local_dir=saved")
    alone = "trainer.n_gpus_per_node=1", f"{ROLLOUT}.tensor_model_parallel_size=1"
    resuming = "trainer.resume_mode=resume_path", "trainer.resume_from_path=saved/global_step_1"
    one = run(tmp_path, *given, *alone, *resuming)
    assert_exact(two)
    assert_exact(one, (2, 3))
    for name in ("attnpin/weights_digest", "attnpin/critic_digest"):
        digests = [line[name] for line in two.values()]
        assert len(set(digests)) == 3
        assert [line[name] for line in one.values()] == digests[1:]


@pytest.mark.hub
def test_the_example_learns():
    example = Path(__file__).parents[3] / "examples" / "grpo_verl.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=3000)
    assert done.returncode == 0, done.stderr[-6000:]
    assert re.findall(r"identical logprobs (\d+)%", done.stdout) == ["100"] * 8
    before, after = map(float, re.findall("held-out reward (.*)", done.stdout))
    assert after > before + 0.1
