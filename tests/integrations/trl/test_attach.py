import inspect
import math

import pytest
import torch
import transformers
import trl
from accelerate.state import AcceleratorState
from support.models import (
    INVARIANT,
    assert_same_tensors,
    padded,
    pinned,
    sequences,
    threads,
    tiny,
    with_lora,
)
from support.training import grpo_trainer, logged, train_exactly, weights
from trl.generation import VLLMGeneration

import attnpin
from attnpin.compat import trl as internals
from attnpin.distributed.pins import policy_of
from attnpin.integrations.trl import attach

pytestmark = pytest.mark.slow
LORA = {"target_modules": "all-linear"}


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_a_lora_run_is_on_policy_and_repeats_at_any_thread_count(tmp_path):
    with threads(1):
        first = train_exactly(grpo_trainer(tiny(), tmp_path, LORA, max_steps=3))
    with threads(3):
        second = train_exactly(grpo_trainer(pinned(), tmp_path, LORA, max_steps=3))
    assert_same_tensors(first, second)


@pytest.mark.parametrize(
    ("family", "lora", "changes"),
    [
        ("llama", LORA, {"bf16": True, "activation_checkpointing": True, "beta": 0.1}),
        ("gemma2", None, {"bf16": True, "top_k": 20, "gradient_accumulation_steps": 2}),
        ("llama", LORA, {"entropy_coef": 0.1, "pad_to_multiple_of": 8}),
        ("qwen3_moe", None, {"router_aux_loss_coef": 0.01}),
        ("llama", None, {"num_iterations": 2, "steps_per_generation": 2, "max_steps": 5}),
    ],
    ids=["mixed precision", "softcap", "entropy bonus", "experts", "reused samples"],
)
def test_other_settings(tmp_path, family, lora, changes):
    trainer = grpo_trainer(tiny(family), tmp_path, lora, **changes)
    train_exactly(trainer)
    if "beta" in changes:
        assert logged(trainer, "kl")[0] == 0 < logged(trainer, "kl")[1]
    if "router_aux_loss_coef" in changes:
        assert min(logged(trainer, "aux_loss")) > 0


def test_a_float32_head_on_a_bfloat16_model(tmp_path):
    model = tiny(dtype=torch.bfloat16, tie_word_embeddings=False)
    train_exactly(grpo_trainer(model, tmp_path, cast_lm_head_to_fp32=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_float32_head_stays_float32_under_autocast(tmp_path, dtype):
    trainer = attach(
        grpo_trainer(tiny(dtype=dtype), tmp_path, bf16=True, cast_lm_head_to_fp32=True)
    )
    model, hidden, ids = trainer.model.eval(), [], sequences(12)[0][None]
    model.model.norm.register_forward_hook(lambda module, args, out: hidden.append(out))
    with torch.no_grad():
        found = trainer._get_per_token_logps_and_entropies(model, ids, ids > 0, 11)[0]
        logits = hidden[-1].double().view(1, 12, -1) @ model.lm_head.weight.double().T
    true = (logits / 0.8).log_softmax(-1)[:, :-1].gather(2, ids[:, 1:, None])[..., 0]
    assert (found - true).abs().max() < 1e-5
    train_exactly(trainer)


@pytest.mark.parametrize(
    "changes",
    [{"beta": 0.1}, {"top_p": 0.7, "num_iterations": 2, "steps_per_generation": 2, "max_steps": 4}],
    ids=["plain", "truncated and reused"],
)
def test_rloo(tmp_path, changes):
    train_exactly(grpo_trainer(tiny(), tmp_path, LORA, kind="RLOO", **changes))


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_truncated_samples_are_scored_over_their_candidates(tmp_path, kind):
    trainer = attach(grpo_trainer(tiny(), tmp_path, kind=kind, top_k=1))
    batch = trainer._generate_and_score_completions([{"prompt": "w5 w6"}] * 4)
    assert batch["completion_mask"].any()
    assert not batch["sampling_per_token_logps"].any()  # the only candidate is certain


@pytest.mark.parametrize("pin_first", [True, False])
def test_a_pin_without_attach_warns_of_the_fused_head(tmp_path, pin_first):
    trainer = grpo_trainer(pinned() if pin_first else tiny(), tmp_path, max_steps=1)
    if not pin_first:
        attnpin.pin(trainer.model, INVARIANT)
    with pytest.warns(UserWarning, match="fused head.*attach"):
        trainer.train()


def test_the_methods_that_are_replaced_take_what_they_are_given():
    for kind in (trl.GRPOTrainer, trl.RLOOTrainer):
        taken = [list(inspect.signature(getattr(kind, x)).parameters) for x in internals.METHODS]
        new_batch, sample, score, loss, order, clip, norm = (names[1:] for names in taken)
        assert (order, clip, norm) == (["dataset"], ["model"], ["model", "grad_norm"])
        assert (new_batch, loss) == (["inputs"], ["model", "inputs"])
        assert sample[:4] == ["prompt_ids", "images", "multimodal_fields", "num_generations"]
        assert set(sample[4:]) <= {"has_tool_images"}
        assert score[0] == "model"
        assert "compute_entropy" in score
    assert "self._llm_weights_sleeping = False" in inspect.getsource(VLLMGeneration.sync_weights)


def test_a_reference_model_is_pinned_too_and_evaluation_is_checked(tmp_path):
    tiny().save_pretrained(tmp_path)
    model = attnpin.pin(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), INVARIANT)
    trainer = grpo_trainer(model, tmp_path, beta=0.1, per_device_eval_batch_size=4)
    train_exactly(trainer)
    assert logged(trainer, "kl")[0] == 0
    assert trainer.evaluate(trainer.train_dataset.select(range(2)))["eval_attnpin/identical"] == 1


def test_logprobs_entropies_and_gradients_are_those_of_trl_within_rounding(tmp_path):
    trainer, batch = (
        grpo_trainer(tiny("gemma2"), tmp_path, entropy_coef=0.1),
        padded(sequences(9, 7)),
    )

    def figures():
        trainer.model.zero_grad()
        found = trainer._get_per_token_logps_and_entropies(
            trainer.model, *batch.values(), 4, compute_entropy=True
        )[:2]
        (found[0].sum() + 3 * found[1].sum()).backward()
        return *found, [p.grad.clone() for p in trainer.model.parameters()]

    stock = figures()
    attach(trainer)
    torch.testing.assert_close(figures(), stock, rtol=1e-3, atol=1e-3)


def test_a_rollout_function_of_ones_own_is_checked(tmp_path):
    def draw(prompts, trainer):
        batch = trainer.processing_class(prompts, padding=True, return_tensors="pt")
        drawn = attnpin.rollout(trainer.model, **batch, max_new_tokens=3, temperature=0.8)
        return {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": drawn.input_ids[:, -3:].tolist(),
            "logprobs": drawn.logprobs[:, -3:].tolist(),
            "env_mask": drawn.completion_mask[:, -3:].int().tolist(),
        }

    with pytest.warns(UserWarning, match="experimental"):
        trainer = grpo_trainer(tiny(), tmp_path, trainer_keywords={"rollout_func": draw})
    train_exactly(trainer)


def test_sampling_that_the_training_pass_could_not_follow_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"repetition_penalty=1\.5, .* off-policy"):
        attach(grpo_trainer(tiny(), tmp_path, repetition_penalty=1.5))
    with pytest.raises(ValueError, match="do_sample=False"):
        attach(grpo_trainer(tiny(), tmp_path, generation_kwargs={"do_sample": False}))
    with pytest.warns(UserWarning, match="experimental"):
        own = grpo_trainer(tiny(), tmp_path, trainer_keywords={"rollout_func": print}, top_p=0.9)
    with pytest.raises(ValueError, match="has a rollout_func and rules tokens out"):
        attach(own)


def test_stop_strings_end_completions(tmp_path):
    stops = {"stop_strings": [f"w{n}" for n in range(50, 100)]}
    trainer = attach(grpo_trainer(tiny(), tmp_path, generation_kwargs=stops))
    batch = trainer._generate_and_score_completions([{"prompt": "w5 w6"}] * 4)
    pairs = zip(batch["completion_ids"], batch["completion_mask"].bool(), strict=True)
    rows = [ids[mask].tolist() for ids, mask in pairs]
    assert any(50 <= row[-1] < 100 for row in rows)
    assert not any(50 <= token < 100 for row in rows for token in row[:-1])


def test_a_resumed_run_ends_with_the_same_weights(tmp_path):
    settings = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    expected = train_exactly(grpo_trainer(tiny(), tmp_path, LORA, **settings))
    resumed = attach(grpo_trainer(tiny(), tmp_path, LORA, **settings))
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_same_tensors(weights(resumed), expected)


def test_without_the_guarantee_the_gap_is_measured(tmp_path):
    trainer = grpo_trainer(attnpin.pin(tiny(), "sdpa"), tmp_path, max_steps=1)
    with pytest.raises(attnpin.InvarianceError, match="without invariant=True"):
        attach(trainer)
    with pytest.warns(UserWarning, match="logprobs differ"):
        attach(trainer, on_mismatch="warn").train()
    assert 0 < logged(trainer, "attnpin/logprob_gap")[0] < 1e-3
    assert logged(trainer, "attnpin/identical")[0] < 1


def drifting(tmp_path, **changes):
    """A trainer whose weights move between sampling and scoring."""
    trainer = grpo_trainer(tiny(), tmp_path, max_steps=1, **changes)
    reward = trainer.reward_funcs[0]

    def meddle(**keywords):
        trainer.model.model.norm.weight.data *= 1.5
        return reward(**keywords)

    trainer.reward_funcs[0] = meddle
    return trainer


@pytest.mark.parametrize("changes", [{}, {"num_iterations": 2}, {"kind": "RLOO"}], ids=str)
def test_a_mismatch_raises_before_the_optimizer_steps(tmp_path, changes):
    trainer = attach(drifting(tmp_path, **changes))
    before = trainer.model.lm_head.weight.clone()
    with pytest.raises(attnpin.InvarianceError, match=r"At step 1, \d+ of \d+ logprobs differ"):
        trainer.train()
    assert torch.equal(trainer.model.lm_head.weight, before)


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_the_loss_divides_by_the_samplers_own_logprobs(tmp_path, kind):
    trainer = attach(attach(drifting(tmp_path, kind=kind)), on_mismatch="log")
    trainer.train()
    assert logged(trainer, "attnpin/ratio_min")[0] < 1 < logged(trainer, "attnpin/ratio_max")[0]
    assert logged(trainer, "clip_ratio/region_mean")[0] > 0  # always 0 if TRL uses its own


def test_a_prepared_model_samples_under_the_autocast_that_it_scores_under():
    from accelerate import Accelerator

    model = with_lora(pinned(), task_type="CAUSAL_LM")
    prompts = padded(sequences(5, 3), "left")
    plain = attnpin.rollout(model, **prompts, max_new_tokens=4, seeds=[0, 1])
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    drawn = attnpin.rollout(model, **prompts, max_new_tokens=4, seeds=[0, 1])
    scored = attnpin.score(model, drawn.input_ids, drawn.attention_mask)
    assert torch.equal(drawn.logprobs, scored * drawn.completion_mask)
    assert not torch.equal(drawn.logprobs, plain.logprobs)


def test_refusals_leave_the_trainer_as_it_was(tmp_path):
    with pytest.raises(TypeError, match="GRPOTrainer"):
        attach(object())
    trainer = grpo_trainer(tiny(), tmp_path, {**LORA, "lora_dropout": 0.1})
    before = set(vars(trainer))
    with pytest.raises(ValueError, match="on_mismatch is 'rais'"):
        attach(trainer, on_mismatch="rais")
    with pytest.raises(attnpin.InvarianceError, match=r"lora_dropout.*disable_dropout=True"):
        attach(trainer)
    trainer.generation_config.temperature = 0.5
    with pytest.raises(ValueError, match=r"samples at temperature 0\.5"):
        attach(trainer)
    trainer.args.use_liger_kernel = True
    with pytest.raises(ValueError, match="use_liger_kernel=True, but Liger"):
        attach(trainer)
    assert set(vars(trainer)) == before
    assert policy_of(trainer.model) is None


def test_suppressed_tokens_are_banned_with_no_mask_for_each_token(tmp_path):
    settings = {"generation_kwargs": {"suppress_tokens": list(range(3, 97))}, "max_steps": 1}
    trainer = grpo_trainer(tiny(), tmp_path, **settings)
    train_exactly(trainer)
    (batch,) = trainer._buffered_inputs
    assert "sampling_mask" not in batch
    assert not ((batch["completion_ids"] >= 3) & (batch["completion_ids"] < 97)).any()
    assert 0 < logged(trainer, "entropy")[0] < math.log(7)


def test_the_asynchronous_trainer_is_refused_by_name():
    with pytest.raises(TypeError, match="can't take TRL's AsyncGRPOTrainer"):
        attach(object.__new__(trl.AsyncGRPOTrainer))
