"""The trainer's side, through verl's own workers."""

import pytest
from support import verl_scenarios as scenarios
from support.meshes import Launch, on
from support.verl import ACTOR, MODEL, ROLLOUT, needs_verl
from support.verl_scenarios import FLOAT32, FSDP

from attnpin.integrations.verl.cpu.launching import VARIABLES

pytestmark = needs_verl

LORA = f"{MODEL}.lora_rank=4"
ULYSSES = f"{ACTOR}.ulysses_sequence_parallel_size=2"
FIXED_BATCHES = (
    f"{ACTOR}.use_dynamic_bsz=False {ACTOR}.ppo_micro_batch_size_per_gpu=1 "
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=2 {MODEL}.use_remove_padding=False"
)
ONE = [
    on("dp1", scenarios.is_exact_over_steps, family="qwen3_moe", overrides=f"{FLOAT32} {LORA}"),
    on("dp1", scenarios.trains_as_the_stock_model_does),
    on("dp1", scenarios.tells_a_mismatch_from_staleness),
    on("dp1", scenarios.has_an_invariant_critic),
    on("dp1", scenarios.trains_reproducibly),
]
TWO = [
    *(
        on("dp2", scenarios.trains_reproducibly, **keywords)
        for keywords in (
            {"overrides": f"{ACTOR}.ppo_max_token_len_per_gpu=17"},
            {"overrides": f"{ULYSSES} critic.fsdp.ulysses_sequence_parallel_size=2"},
            {"overrides": f"{FSDP}.use_no_sync_for_gradient_accumulation=True", "resumed": True},
            {"overrides": f"{FSDP}.fsdp_size=1 critic.fsdp.offload_policy=True", "resumed": True},
        )
    ),
    *(
        on("dp2", scenarios.is_exact_over_steps, overrides=overrides)
        for overrides in (
            f"{FLOAT32} {ULYSSES}",
            f"{FLOAT32} {FIXED_BATCHES} {MODEL}.enable_gradient_checkpointing=False",
            f"{MODEL}.use_fused_kernels=True {ACTOR}.pad_to_length=True {FSDP}.fsdp_size=1",
            f"{FSDP}.model_dtype=bf16 {LORA} {ULYSSES}",
            f"{FSDP}.param_offload=True {FSDP}.optimizer_offload=True {FSDP}.forward_prefetch=True",
            f"{FSDP}.offload_policy=True {FSDP}.reshard_after_forward=False",
            f"{FSDP}.use_no_sync_for_gradient_accumulation=True",
        )
    ),
    on("dp2", scenarios.is_exact_over_steps, family="qwen3_moe", overrides=ULYSSES),
    on("dp2", scenarios.is_exact_over_steps, family="gemma2"),  # tied, with a softcap
    on("dp2", scenarios.is_exact_over_steps, family="olmo2"),  # with a float32 rotary table
    on("dp2", scenarios.is_exact_over_steps, family="qwen3_next"),
    on("dp2", scenarios.is_exact_over_steps, family="qwen3_5"),
    on("dp2", scenarios.is_exact_over_steps, family="qwen3_5", overrides=f"{LORA} {ULYSSES}"),
    on("dp2", scenarios.is_exact_over_steps, overrides=FLOAT32.replace("32", "16")),
    on("dp2", scenarios.trains_as_the_stock_model_does),
    on("dp2", scenarios.trains_as_the_stock_model_does, overrides=ULYSSES),
    on("dp2", scenarios.tells_a_mismatch_from_staleness),
    on("dp2", scenarios.has_a_reference_equal_to_the_first_sampler),
    on("dp2", scenarios.has_an_invariant_critic),
    on(
        "dp2",
        scenarios.has_an_invariant_critic,
        overrides="critic.fsdp.ulysses_sequence_parallel_size=2",
    ),
    on("dp2", scenarios.resumes_from_a_checkpoint),
]


def launch(ranks, name, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in VARIABLES.items():
            patch.setenv(variable, value)
        patch.delenv("ATTNPIN_VLLM")
        patch.setenv("SHARED_FOLDER", str(tmp_path_factory.getbasetemp() / "verl"))
        return Launch(ranks, __file__, name, tmp_path_factory.mktemp(name))


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return launch(1, "ONE", tmp_path_factory)


@pytest.fixture(scope="module")
def two_ranks(one_rank, tmp_path_factory):
    """After the other, whose results it must reproduce."""
    return launch(2, "TWO", tmp_path_factory)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ONE, ids=lambda scenario: scenario.name)
def test_on_one_rank(one_rank, scenario):
    one_rank.check(scenario)


@pytest.mark.exhaustive
@pytest.mark.parametrize("scenario", TWO, ids=lambda scenario: scenario.name)
def test_on_two_ranks(two_ranks, scenario):
    two_ranks.check(scenario)
