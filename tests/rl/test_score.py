import pickle
import warnings

import peft
import pytest
import torch
from support.models import (
    INVARIANT,
    VOCABULARY,
    assert_same_tensors,
    padded,
    pinned,
    sequences,
    threads,
    tiny,
    with_lora,
)
from sweep.building import build
from torch.utils._python_dispatch import TorchDispatchMode

import attnpin
from attnpin.dispatch import environment
from attnpin.rl import scoring

ROWS = sequences(13, 4, 9)
BATCH = padded(ROWS)
BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 40}

pytestmark = pytest.mark.filterwarnings("error:The head of this")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK_TOKENS", 5)
    monkeypatch.setattr(environment, "_warned", set())


def from_whole_logits(model, temperature=1.0):
    logits = model(**BATCH).logits[:, -13:]
    values = attnpin.logprobs(logits[:, :-1], BATCH["input_ids"][:, 1:], temperature=temperature)
    return torch.nn.functional.pad(values, (1, 0)) * BATCH["attention_mask"]


def gradients(model, values):
    model.zero_grad()
    (values * torch.linspace(-1, 2, 13)).sum().backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(pinned(), config)


HEADS = {
    "plain": pinned,
    "softcap": lambda: pinned("gemma2"),
    "divided": lambda: pinned("granite", logits_scaling=3.0),
    "multiplied": lambda: pinned("cohere", logit_scale=0.3),
    "experts": lambda: pinned("qwen3_moe", output_router_logits=True),
    "gpt2": lambda: pinned("gpt2"),
    "inner decoder": lambda: tiny("opt", ffn_dim=40, word_embed_proj_dim=72),
    "lora": lambda: with_lora(pinned(tie_word_embeddings=False), target_modules=["lm_head"]),
    "saved copy": lambda: with_lora(pinned(tie_word_embeddings=False), modules_to_save=["lm_head"]),
    "prompt tuning": prompt_tuned,
}


@pytest.mark.parametrize("head", HEADS)
def test_chunks_give_what_the_whole_logits_give(head):
    model = HEADS[head]()
    expected, found = from_whole_logits(model, 0.6), attnpin.score(model, **BATCH, temperature=0.6)
    if head == "inner decoder":  # not pinned
        torch.testing.assert_close(found, expected)
    else:
        assert torch.equal(found, expected)
    wanted = gradients(model, expected)
    assert wanted
    torch.testing.assert_close(gradients(model, found), wanted, rtol=1e-4, atol=1e-4)


def test_values_against_plain_pytorch():
    scored = attnpin.score(pinned(), **BATCH, temperature=2.0)
    assert scored.dtype == torch.float32
    for row, found in zip(ROWS, scored, strict=True):
        logits = tiny().double()(row[None]).logits[0, :-1] / 2
        expected = logits.log_softmax(-1).gather(1, row[1:, None])[:, 0].float()
        torch.testing.assert_close(found[1 : len(row)], expected)
        assert found[0] == 0
        assert (found[len(row) :] == 0).all()


@pytest.mark.parametrize(
    ("make", "family", "changes"),
    [
        (pinned, "mistral", {}),
        (tiny, "gpt2", {}),
        (tiny, "bart", BART),  # which takes no positions
        (tiny, "lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_padding_may_lie_anywhere_and_hold_anything(make, family, changes):
    warnings.filterwarnings("ignore", "The head of this Bart")
    model, row = make(family, **changes), ROWS[2]
    real = torch.tensor([0, 0, 1, 1, 0, 1, 1, 1, 0, 0, 1, 1, 1, 1, 0], dtype=torch.bool)
    ids = torch.full((15,), -100).masked_scatter(real, row)
    found, expected = (
        attnpin.score(model, ids[None], real[None])[0],
        attnpin.score(model, row[None]),
    )
    assert (found[~real] == 0).all()
    torch.testing.assert_close(found[real], expected[0])
    assert make is tiny or torch.equal(found[real], expected[0])


def test_a_model_that_would_count_padding_as_it_samples_says_so():
    with pytest.warns(UserWarning, match="takes no position_ids"):
        attnpin.rollout(tiny("bart", **BART), **BATCH, max_new_tokens=1, forced_eos_token_id=2)


class Logits(TorchDispatchMode):
    """The most rows that any tensor with the vocabulary as its last dimension has had."""

    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,):
            weight = result.shape == (72, VOCABULARY)
            self.rows = max(self.rows, 0 if weight else result.numel() // VOCABULARY)
        return result


def test_no_more_than_a_chunk_of_logits_is_ever_held():
    model, saved = pinned("gemma2"), []

    def keep(x):
        saved.append(x.numel() // VOCABULARY if x.shape[-1:] == (VOCABULARY,) else 0)
        return x

    with Logits() as logits:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            scored = attnpin.score(model, **BATCH)
        scored.sum().backward()
    assert logits.rows == 5
    assert max(saved) == 1  # the packed row's last logits, which are dropped at once


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_are_the_same_under_checkpointing_and_any_threads(reentrant):
    model = pinned().train()
    with threads(1):
        expected = gradients(model, attnpin.score(model, **BATCH))
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    with threads(5):
        assert_same_tensors(gradients(model, attnpin.score(model, **BATCH)), expected)


@pytest.mark.slow
def test_a_compiled_model_stays_compiled():
    model, graphs = pinned("gemma2"), []

    def count(graph, _):
        graphs.append(graph)
        return graph

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This model is pinned")
        found = attnpin.score(torch.compile(model, backend=count, fullgraph=True), **BATCH)
    assert len(graphs) == 1
    expected = attnpin.score(model, **BATCH)
    assert torch.equal(found, expected)
    assert_same_tensors(gradients(model, found), gradients(model, expected))


def test_a_model_that_has_sampled_and_scored_can_still_be_sent_to_a_worker():
    model = pinned()
    attnpin.rollout(model, **BATCH, max_new_tokens=1)
    expected = attnpin.score(model, **BATCH)
    assert torch.equal(attnpin.score(pickle.loads(pickle.dumps(model)), **BATCH), expected)


def test_a_head_that_cannot_be_run_apart_is_scored_whole_with_a_warning():
    model = pinned()

    def sharpen(module, args, output):
        output.logits = output.logits * 1.001

    model.register_forward_hook(sharpen)
    with pytest.warns(UserWarning, match="all of a batch's logits"):
        assert torch.equal(attnpin.score(model, **BATCH), from_whole_logits(model))


def test_a_head_inside_another_model_is_scored_whole():
    model = attnpin.pin(build("llama4"), INVARIANT)
    ids = torch.arange(20, 32)[None]
    expected = attnpin.logprobs(model(ids).logits[:, :-1], ids[:, 1:])
    with pytest.warns(UserWarning, match="all of a batch's logits"):
        assert torch.equal(attnpin.score(model, ids)[:, 1:], expected)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0), (2, 1)])
def test_nothing_to_score(shape):
    scored = attnpin.score(pinned(), torch.ones(shape, dtype=torch.int32))
    assert torch.equal(scored, torch.zeros(shape))


def test_a_batch_of_padding_has_zero_gradients():
    model = pinned()
    scored = attnpin.score(model, BATCH["input_ids"], torch.zeros(3, 13))
    assert not any(grad.any() for grad in gradients(model, scored).values())


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (([[1, 2]],), TypeError, "input_ids is a list"),
        ((torch.ones(1, 2),), TypeError, "input_ids is torch.float32"),
        ((ROWS[0],), ValueError, r"input_ids\[None\]"),
        ((torch.tensor([[1, 101]]),), ValueError, "holds 101.*0 to 100"),
        ((ROWS[1][None], torch.ones(1, 3)), ValueError, r"attention_mask is \(1, 3\)"),
        ((ROWS[1][None], torch.tensor([[1, 1, 2, 2]])), ValueError, "attention_mask holds 2"),
    ],
)
def test_bad_inputs(arguments, error, words):
    with pytest.raises(error, match=words):
        attnpin.score(tiny(), *arguments)


def test_a_model_without_a_head():
    with pytest.raises(TypeError, match=r"BertModel.*AutoModelForCausalLM"):
        attnpin.score(attnpin.pin(tiny("bert"), INVARIANT), **BATCH)


def test_a_completion_mask_and_a_temperature_for_each_row():
    model, wanted = pinned(), torch.arange(13).expand(3, -1) % 3 > 0
    found = attnpin.score(model, **BATCH, completion_mask=wanted, temperature=[0.5, 1.0, 2.0])
    for row, temperature in enumerate((0.5, 1.0, 2.0)):
        assert torch.equal(found[row], (from_whole_logits(model, temperature) * wanted)[row])


def test_token_types_follow_the_prompts():
    model, types = pinned("gpt2"), BATCH["input_ids"] % 3
    drawn = attnpin.rollout(
        model, **BATCH, token_type_ids=types, max_new_tokens=3, num_return_sequences=2
    )
    for given, same in ((types, True), (None, False)):
        wanted = drawn.completion_mask
        scored = attnpin.score(model, *drawn[:2], completion_mask=wanted, token_type_ids=given)
        assert torch.equal(scored, drawn.logprobs) == same


@pytest.mark.parametrize("name", ["temprature", "pixel_values", "labels", "position_ids"])
def test_a_keyword_that_would_be_dropped_is_refused(name):
    with pytest.raises(TypeError, match=f"takes (no )?{name}"):
        attnpin.score(tiny(), **BATCH, **{name: BATCH["input_ids"]})
