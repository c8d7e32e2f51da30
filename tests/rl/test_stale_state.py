"""What was computed under one state of a model is never passed off as another's."""

import peft
import pytest
import torch
import transformers
from support.models import INVARIANT, pinned, tiny, with_lora

import attnpin

IDS = torch.arange(3, 15).view(2, 6)


def sample(model, ids=IDS, **keywords):
    return attnpin.rollout(model, ids, max_new_tokens=8, seeds=[0, 1], **keywords)


def assert_exact(model, drawn):
    scored = attnpin.score(model, drawn.input_ids, drawn.attention_mask)
    assert torch.equal(scored * drawn.completion_mask, drawn.logprobs)


def two_adapters(model, **changes):
    model = with_lora(model, **changes)
    with torch.random.fork_rng():
        torch.manual_seed(5)
        model.add_adapter("other", model.peft_config["default"])
    return model


def step(model):
    attnpin.score(model, IDS).sum().backward()
    torch.optim.AdamW(model.parameters(), 1e-2).step()


CHANGES = {
    "a step": (step, "the weights"),
    "a switch": (lambda model: model.set_adapter("other"), "the adapters"),
    "a merge": (lambda model: model.merge_adapter(), "the adapters"),
    "adapters off": (lambda model: model.base_model.disable_adapter_layers(), "the adapters"),
    "unpin": (attnpin.unpin, "the pin"),
}


@pytest.mark.parametrize("name", [*CHANGES, "a write to .data"])
def test_a_cache_from_before_a_change_is_refused_and_left_as_it_was(name):
    def write(model):
        model.get_input_embeddings().weight.data.neg_()

    (change, words), model = CHANGES.get(name, (write, "the weights")), two_adapters(pinned())
    cache = transformers.DynamicCache()
    longer = torch.cat([sample(model, cache=cache).input_ids, IDS[:, :2]], 1)
    length = cache.get_seq_length()
    change(model)
    with pytest.raises((attnpin.InvarianceError, ValueError), match=words):
        sample(model, longer, cache=cache)
    assert cache.get_seq_length() == length


def test_so_is_one_that_a_plain_pass_filled():
    model, cache = pinned(), transformers.DynamicCache()
    with torch.no_grad():
        model(IDS[:, :4], past_key_values=cache)
    step(model)
    with pytest.raises(ValueError, match="filled before a change to the weights"):
        sample(model, cache=cache)


def test_a_cache_that_a_plain_pass_filled_serves_several_samples():
    model, cache = pinned(), transformers.DynamicCache()
    with torch.no_grad():
        model(IDS[:, :4], past_key_values=cache)
    assert_exact(model, sample(model, cache=cache, num_return_sequences=2))


@pytest.mark.parametrize("own_loop", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_during_a_rollout_is_refused(name, own_loop):
    (change, words), model = CHANGES[name], two_adapters(pinned())

    def meddle(ids, scores):
        if ids.shape[1] == 11:
            with torch.enable_grad():
                change(model)
        return scores

    keywords = {} if own_loop else {"cache": transformers.DynamicCache()}
    with pytest.raises(attnpin.InvarianceError, match=words):
        sample(model, logits_processor=[meddle], **keywords)
    assert_exact(attnpin.pin(model, INVARIANT), sample(model))


def test_an_activated_adapter_that_a_drawn_token_invokes_is_refused():
    def invoked_by(token):
        return with_lora(pinned(), task_type="CAUSAL_LM", alora_invocation_tokens=[token])

    token = int(sample(pinned()).input_ids[0, 8])
    with pytest.raises(attnpin.InvarianceError, match=rf"Row 0 drew \[{token}\].*bad_words_ids"):
        sample(invoked_by(token))
    model = invoked_by(int(IDS[0, 2]))
    assert_exact(model, sample(model, bad_words_ids=[[int(IDS[0, 2])]]))


def test_adapters_may_be_switched_before_the_backward_pass_unless_the_head_has_one():
    def gradients(score, model, targets):
        model = two_adapters(model, target_modules=targets)
        loss = score(model, IDS).sum()
        model.set_adapter("other")
        loss = loss + score(model, IDS).sum()
        held = [p.requires_grad_() for name, p in model.named_parameters() if "lora" in name]
        return torch.autograd.grad(loss, held)

    def stock(model, ids):
        return model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])

    found = gradients(attnpin.score, pinned(), ["q_proj"])
    torch.testing.assert_close(found, gradients(stock, tiny(), ["q_proj"]), rtol=1e-4, atol=1e-4)
    with pytest.raises(attnpin.InvarianceError, match="adapters changed after the forward pass"):
        gradients(attnpin.score, pinned(), ["q_proj", "lm_head"])


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_documents_under_a_learned_prompt_are_refused(kind):
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = attnpin.pin(peft.get_peft_model(tiny(), config).eval(), INVARIANT)
    row, ends = IDS.view(1, -1), torch.tensor([0, 6, 12], dtype=torch.int32)
    model(input_ids=row)
    for boundaries in (
        {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends},
        {"position_ids": torch.arange(6).repeat(2)[None]},
    ):
        with pytest.raises(
            (attnpin.InvarianceError, ValueError), match=r"prompt|cover|Packed documents"
        ):
            model(input_ids=row, **boundaries)
