"""What is refused before Ray starts, and what the entry point imports."""

import os
import re
import subprocess
import sys

import pytest
from support import verl
from support.verl import ACTOR, MODEL, ROLLOUT

import attnpin
from attnpin.integrations.verl import settings


@pytest.fixture(scope="module")
def check():
    """Checks verl's default config, with these changes."""
    omegaconf = pytest.importorskip("omegaconf").OmegaConf
    defaults = omegaconf.to_container(verl.config())

    def run(changes):
        config = omegaconf.merge(defaults, omegaconf.from_dotlist(changes.split()))
        settings.check(omegaconf.to_container(config, resolve=True))

    return run


@verl.needs_verl
@pytest.mark.parametrize(
    "changes",
    [
        "",
        "attnpin.reproducible=True data.seed=0 attnpin.on_mismatch=warn",
        "algorithm.adv_estimator=grpo critic.strategy=fsdp my_reward.scale=2",
        "algorithm.rollout_correction.bypass_mode=True trainer.v1.trainer_mode=colocate_async",
        f"{ROLLOUT}.top_p=0.9 {ROLLOUT}.logprobs_mode=raw_logprobs {ROLLOUT}.val_kwargs.top_k=5",
        f"{ROLLOUT}.dtype=float16 {ACTOR}.fsdp_config.mixed_precision.param_dtype=fp16",
        f"reward.reward_model.rollout.name=sglang {MODEL}.override_config.attention_dropout=0",
    ],
)
def test_safe_settings_pass(check, changes):
    check(changes)


@verl.needs_verl
@pytest.mark.parametrize(
    "change",
    [
        f"{ACTOR}.strategy=megatron",
        "critic.strategy=fsdp",
        f"{ROLLOUT}.name=sglang",
        "trainer.use_v1=False",
        "trainer.v1.trainer_mode=separate_async",
        f"{ROLLOUT}.checkpoint_engine.backend=nccl",
        f"{ROLLOUT}.calculate_log_probs=False",
        f"{ROLLOUT}.quantization=fp8",
        f"{ROLLOUT}.data_parallel_size=2",
        f"{ROLLOUT}.dtype=float16",
        f"{ROLLOUT}.temperature=0.001",
        f"{ROLLOUT}.top_k=20",
        f"{ROLLOUT}.logprobs_mode=raw_logprobs {ROLLOUT}.temperature=0.7",
        f"{ROLLOUT}.engine_kwargs.vllm.kv_cache_dtype=fp8",
        f"{ROLLOUT}.engine_kwargs.vllm.worker_extension_cls=mine",
        f"{ACTOR}.fsdp_config.qat.enable=True",
        f"{ACTOR}.an_option_of_tomorrow=1",
        f"{MODEL}.use_liger=True",
        f"{MODEL}.lora.merge=True",
        f"{MODEL}.mtp.enable=True",
        "distillation.enabled=True",
        "skip.rollout_tq.enable=True",
        "attnpin.on_mismatch=ignore",
        "attnpin.on_missmatch=warn",
    ],
)
def test_any_other_is_refused_by_name(check, change):
    with pytest.raises(attnpin.InvarianceError, match=re.escape(change.partition("=")[0])):
        check(change)


@verl.needs_verl
@pytest.mark.parametrize(
    "change",
    [
        "data.seed=null",
        "trainer.v1.trainer_mode=colocate_async",
        "algorithm.filter_groups.enable=True",
        f"{ACTOR}.shuffle=True",
        f"{ACTOR}.policy_loss.loss_mode=kl_cov",
        f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm",
    ],
)
def test_a_reproducible_run_refuses_more(check, change):
    check(change)
    with pytest.raises(attnpin.InvarianceError, match=re.escape(change.partition("=")[0])):
        check(f"attnpin.reproducible=True data.seed=0 {change}")


def entered(value, program):
    variables = os.environ | {"ATTNPIN_VERL": value}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_the_entry_point_imports_nothing_unless_asked_to():
    done = entered("0", "import sys, attnpin_verl; print('attnpin' in sys.modules)")
    assert done.stdout == "False\n"


@pytest.mark.parametrize(
    ("value", "error"), [("maybe", "Set it to 1 or 0"), ("1", "and this is 0.8.0")]
)
def test_verl_cannot_swallow_a_failure_to_start(value, error):
    older = "import importlib.metadata as m; m.version = lambda _: '0.8.0'\n"
    done = entered(value, f"{older}try: import attnpin_verl\nexcept Exception: pass")
    assert done.returncode == 1
    assert error in done.stderr
