"""A pin belongs to one model, holds on every path, and can be undone."""

import copy
import inspect
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support import models
from support.models import INVARIANT, alone, padded, pinned, sequences, tiny
from torch.utils.checkpoint import checkpoint

import attnpin
from attnpin.distributed.pins import policy_of
from attnpin.hf.entries import LAST_HIDDEN
from attnpin.hf.state import backend_of
from attnpin.invariance.mode import InvariantMode

ROWS = sequences(9, 5)
BATCH = padded(ROWS)


def backends_used(model):
    with attnpin.record() as calls:
        model(**BATCH)
    return {call.backend for call in calls}


def attributes(model):
    return [sorted(vars(module)) for module in model.modules()]


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_unpin_restores_the_model(family):
    model = tiny(family)
    logits, config, before = alone(model, ROWS), model.config, attributes(model)
    assert attnpin.pin(model, INVARIANT) is model
    assert not torch.equal(alone(model, ROWS), logits)
    assert attnpin.unpin(model) is model
    assert torch.equal(alone(model, ROWS), logits)
    assert (model.config is config, attributes(model), policy_of(model)) == (True, before, None)


def test_unpin_keeps_edits_made_to_the_config():
    model = pinned()
    model.resize_token_embeddings(120, mean_resizing=False)
    attnpin.unpin(model)
    assert (model.config.vocab_size, model.config._attn_implementation) == (120, "eager")


def test_parameters_classes_and_signatures_stay_as_they_were():
    model = tiny()

    def description():
        parameters = [(name, id(p)) for name, p in model.named_parameters()]
        kinds = [(type(m), inspect.signature(m.forward)) for m in model.modules()]
        return parameters, list(model.state_dict()), kinds, model.config.to_json_string()

    before = description()
    attnpin.pin(model, INVARIANT)
    assert description() == before


def test_pinning_again_replaces_the_policy():
    model = attnpin.pin(pinned(), "reference")
    assert backends_used(model) == {"reference"}
    assert torch.equal(alone(model, ROWS), alone(attnpin.pin(tiny(), "reference"), ROWS))


def test_a_lock_supplies_the_policy_and_a_mismatch_undoes_the_pin(tmp_path):
    attnpin.write_lock(pinned(), tmp_path / "run.lock")
    assert policy_of(attnpin.pin(tiny(), lock=tmp_path / "run.lock")).invariant
    model = attnpin.pin(tiny(dtype=torch.bfloat16), "reference")
    with pytest.raises(attnpin.InvarianceError, match="dtype"):
        attnpin.pin(model, lock=tmp_path / "run.lock")
    assert backends_used(model) == {"reference"}


def test_the_environment_is_read_by_pin(monkeypatch):
    monkeypatch.setenv("ATTNPIN_BACKEND", "reference")
    model = attnpin.pin(tiny())
    monkeypatch.setenv("ATTNPIN_BACKEND", "native")
    assert backends_used(model) == {"reference"}
    assert backend_of(model) == "reference"


def test_models_built_from_one_config_each_keep_their_own_backend():
    config = models.tiny_config()
    first, second, third = (transformers.LlamaForCausalLM(config) for _ in range(3))
    stock = alone(third, ROWS)
    attnpin.pin(first, INVARIANT)
    attnpin.pin(second, "reference")
    transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    assert [backends_used(m) for m in (first, second, third)] == [{"native"}, {"reference"}, set()]
    assert torch.equal(alone(third, ROWS), stock)


def test_the_registered_name_gets_no_special_treatment():
    name = attnpin.pin(tiny(), "sdpa_flash").config._attn_implementation
    assert not any(word in name for word in ("flash", "sdpa", "/"))
    assert name in transformers.AttentionMaskInterface()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_pinned_and_independent(duplicate):
    model = pinned("gemma2")
    models.sample(model, ROWS)
    expected, twin = alone(model, ROWS), duplicate(model)
    attnpin.unpin(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(alone(twin, ROWS), expected)
    models.assert_sampling_equals_training(twin)
    assert torch.equal(alone(attnpin.unpin(twin), ROWS), alone(tiny("gemma2"), ROWS))


def test_the_pin_follows_a_change_of_dtype():
    model = pinned("gemma3_text").to(torch.bfloat16)
    assert torch.equal(alone(model, ROWS), alone(pinned("gemma3_text", torch.bfloat16), ROWS))


def test_a_saved_checkpoint_is_the_same_as_an_unpinned_ones(tmp_path):
    pinned("qwen3_moe").save_pretrained(tmp_path / "pinned")
    tiny("qwen3_moe").save_pretrained(tmp_path / "stock")
    files = [
        {f.name: f.read_bytes() for f in (tmp_path / d).iterdir()} for d in ("pinned", "stock")
    ]
    assert files[0] == files[1]


@pytest.mark.slow
def test_a_pickled_model_has_the_same_bits_in_another_process(tmp_path):
    model = pinned()
    torch.save((model, BATCH, model(**BATCH).logits), tmp_path / "model.pt")
    script = (
        "import sys, torch; model, batch, logits = torch.load(sys.argv[1], weights_only=False);"
        "sys.exit(not torch.equal(model(**batch).logits, logits))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_bits(family, reentrant):
    model = pinned(family).train()
    expected = models.gradients(model, BATCH)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with attnpin.record() as calls:
        models.assert_same_tensors(models.gradients(model, BATCH), expected)
    assert [call.backend for call in calls] == ["native"] * 4


class SquashingLayer(transformers.GradientCheckpointingLayer):
    """Has an operator to replace in the very code that is recomputed."""

    def forward(self, hidden_states, **_):
        return torch.nn.functional.silu(hidden_states) * hidden_states.mean(-1, keepdim=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_covers_a_layers_own_code(reentrant):
    model = tiny()
    model.model.layers[1] = SquashingLayer()
    expected = models.gradients(attnpin.pin(model, INVARIANT).train(), BATCH)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    models.assert_same_tensors(models.gradients(model, BATCH), expected)


def test_the_last_hidden_state_can_be_had_without_hooks():
    model = pinned()
    (hidden,) = model(**BATCH, **{LAST_HIDDEN: True}).hidden_states
    assert torch.equal(hidden, model.model(**BATCH).last_hidden_state)
    assert not any(module._forward_hooks for module in model.modules())


def test_a_part_of_the_model_is_invariant_when_called_directly():
    model = pinned("qwen3_moe")
    hidden = model.model(**padded(ROWS, "left")).last_hidden_state[1, -5:]
    logits = torch.stack([model.lm_head(row) for row in hidden])
    assert torch.equal(logits, alone(model, ROWS[1:]))
    mixture, x = model.model.layers[0].mlp, hidden[None].detach().requires_grad_()
    assert torch.equal(checkpoint(mixture, x, use_reentrant=False)[:, :1], mixture(x[:, :1]))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_in_a_pass_leaves_nothing_behind(error):
    model, stock = pinned(), tiny()
    expected = alone(model, ROWS), alone(stock, ROWS)

    def fail(*_):
        raise error

    hook = model.model.layers[1].mlp.up_proj.register_forward_hook(fail)
    with pytest.raises(error):
        model(**BATCH)
    hook.remove()
    assert torch._C._len_torch_function_stack() == 0
    assert torch.equal(alone(model, ROWS), expected[0])
    assert torch.equal(alone(stock, ROWS), expected[1])


def test_threads_share_a_pinned_model_beside_a_stock_one():
    model, stock = pinned("qwen3_moe"), tiny("qwen3_moe")

    def work(which):
        keywords = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(which.generate(**padded(ROWS, "left"), **keywords).logits)

    expected = {model: work(model), stock: work(stock)}
    with ThreadPoolExecutor(4) as pool:
        jobs = [(which, pool.submit(work, which)) for which in [model, model, stock] * 3]
        assert all(torch.equal(job.result(), expected[which]) for which, job in jobs)


def test_only_the_first_decoding_step_is_watched(monkeypatch):
    model, opened = pinned(), []
    monkeypatch.setattr(InvariantMode, "__exit__", lambda *_: opened.append(pop()) and None)
    pop = torch._C._pop_torch_function_stack
    models.sample(model, ROWS, steps=8)
    assert len(opened) == 2  # the prompt, and one step


@torch.no_grad()
def test_a_module_added_between_decoding_steps_is_seen():
    model, cache = pinned(), transformers.DynamicCache()
    for _ in range(3):
        model(ROWS[0][None, :1], None, None, cache)
    model.model.layers[0].mlp.act_fn = torch.nn.Mish()
    with pytest.raises(attnpin.InvarianceError, match="act_fn"):
        model(ROWS[0][None, :1], None, None, cache)


def test_a_forward_that_another_library_wraps_or_replaces():
    model = pinned()
    inner, head = model.forward, model.lm_head
    model.forward = lambda *args, **kwargs: inner(*args, **kwargs)
    head.forward = lambda x: torch.nn.functional.linear(x, head.weight)
    expected = alone(model, ROWS[:1])
    hidden = model.model(ROWS[0][None]).last_hidden_state[0]
    assert torch.equal(torch.stack([head(row) for row in hidden]), expected)
    assert torch.equal(expected, alone(pinned(), ROWS[:1]))
    assert torch.equal(alone(attnpin.unpin(model), ROWS), alone(tiny(), ROWS))


@pytest.mark.parametrize("hook_first", [False, True])
def test_offloaded_weights_give_the_same_bits(hook_first):
    from accelerate import cpu_offload

    cpu = torch.device("cpu")
    model = attnpin.pin(cpu_offload(tiny(), cpu), INVARIANT) if hook_first else pinned()
    model = model if hook_first else cpu_offload(model, cpu)
    assert torch.equal(alone(model, ROWS), alone(pinned(), ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("mixed_precision", [False, True])
def test_the_transformers_trainer_keeps_the_pin(tmp_path, mixed_precision):
    model = pinned()
    before = alone(model, ROWS)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=2,
        per_device_train_batch_size=2,
        gradient_checkpointing=True,
        bf16=mixed_precision,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row, "unused": 0} for row in sequences(8, 8, 8, 8)]
    with attnpin.record() as calls:
        transformers.Trainer(model, arguments, train_dataset=data).train()
    assert {call.backend for call in calls} == {"native"}
    assert not torch.equal(alone(model.eval(), ROWS), before)
    models.assert_sampling_equals_training(model)


def test_a_model_of_ones_own_around_a_transformers_model():
    class Critic(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = tiny().model, torch.nn.Linear(72, 3)

        def forward(self, input_ids, attention_mask=None):
            return self.head(self.body(input_ids, attention_mask).last_hidden_state).sigmoid()

    critic = attnpin.pin(Critic(), INVARIANT)
    assert torch.equal(critic(**padded(ROWS, "left"))[1, -5:], critic(ROWS[1][None])[0])
