import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from support.models import (
    FAMILIES,
    INVARIANT,
    VOCABULARY,
    padded,
    pinned,
    sequences,
    threads,
    tiny,
    tiny_config,
    with_lora,
)
from support.training import tokenizer

import attnpin
from attnpin.rl import drawing

PROMPTS = sequences(9, 3, 6)
SEEDS = [11, 12, 13]


@pytest.fixture(scope="module")
def model():
    return pinned()


def sample(model, prompts=PROMPTS, side="left", **keywords):
    keywords = {"max_new_tokens": 7, "seeds": SEEDS[: len(prompts)], **keywords}
    return attnpin.rollout(model, **padded(prompts, side), **keywords)


def completions(drawn):
    return [
        ids[new].tolist() for ids, new in zip(drawn.input_ids, drawn.completion_mask, strict=True)
    ]


def matches_score(model, drawn, temperature=1.0):
    scored = attnpin.score(model, drawn.input_ids, drawn.attention_mask, temperature=temperature)
    assert (drawn.logprobs[drawn.completion_mask] < 0).all()
    return torch.equal(drawn.logprobs, scored * drawn.completion_mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_sampled_logprobs_are_the_scored_ones(family, dtype):
    model = pinned(family, dtype)
    assert matches_score(model, sample(model, temperature=0.7), 0.7)


def test_a_stock_model_samples_too_but_its_logprobs_differ():
    model = tiny()
    drawn = sample(model)
    scored = attnpin.score(model, drawn.input_ids, drawn.attention_mask) * drawn.completion_mask
    torch.testing.assert_close(drawn.logprobs, scored)
    assert not torch.equal(drawn.logprobs, scored)


@pytest.mark.parametrize(
    "keywords",
    [
        {"side": "right"},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
    ],
    ids=str,
)
def test_padding_and_cache_change_nothing(keywords):
    model = pinned("gemma2")
    drawn = sample(model, **keywords)
    assert completions(drawn) == completions(sample(model))
    assert torch.equal(
        drawn.input_ids[:, :9], padded(PROMPTS, keywords.get("side", "left"))["input_ids"]
    )
    assert matches_score(model, drawn)


def test_lora_on_the_head_under_autocast():
    model = with_lora(pinned(tie_word_embeddings=False), target_modules=["q_proj", "lm_head"])
    with torch.autocast("cpu", torch.bfloat16):
        assert matches_score(model, sample(model))


@pytest.mark.parametrize(
    "keywords", [{}, {"top_p": 0.8, "top_k": 30}, {"repetition_penalty": 50.0}], ids=str
)
def test_a_seed_makes_a_sample_independent_of_its_batch(model, keywords):
    together = completions(sample(model, max_new_tokens=24, **keywords))
    with threads(5):
        for prompt, seed, expected in zip(PROMPTS, SEEDS, together, strict=True):
            alone = sample(model, [prompt], seeds=[seed], max_new_tokens=24, **keywords)
            assert completions(alone) == [expected]
    assert completions(sample(model, seeds=[1, 2, 3], max_new_tokens=24, **keywords)) != together


def test_padding_is_not_penalised_as_a_repeat():
    model = pinned(tie_word_embeddings=False)
    favourite = completions(sample(model, do_sample=False))[1][0]
    model.lm_head.weight.data[0] = 1.5 * model.lm_head.weight.data[favourite]
    assert completions(sample(model, do_sample=False, repetition_penalty=50.0))[1][0] == 0


def test_seeds_leave_torch_alone_and_without_them_torch_decides(model):
    before = torch.get_rng_state()
    expected = completions(sample(model))
    assert torch.equal(torch.get_rng_state(), before)
    for seeds in (torch.tensor(SEEDS), np.array(SEEDS), range(11, 14)):
        assert completions(sample(model, seeds=seeds)) == expected
    with torch.random.fork_rng():
        torch.manual_seed(0)
        first, second = (completions(sample(model, seeds=None)) for _ in range(2))
        torch.manual_seed(0)
        assert completions(sample(model, seeds=None)) == first != second


def test_several_samples_of_each_prompt(model):
    drawn = sample(model, num_return_sequences=2)
    assert completions(drawn)[::2] == completions(sample(model)) != completions(drawn)[1::2]
    assert matches_score(model, drawn)


def test_draws_follow_the_distribution():
    chances = torch.tensor([0.5, 0.0, 0.3, 0.15, 0.05, 0.0])
    streams = drawing.Streams(range(4000), 1, chances.device)
    tokens = streams.draw(chances.log().expand(4000, -1), torch.arange(4000), 0)
    found = tokens.bincount(minlength=6) / 4000
    assert ((found - chances).abs() <= 4 * (chances * (1 - chances) / 4000).sqrt()).all()


def ranks_of_drawn(model, drawn):
    logits = model(drawn.input_ids, drawn.attention_mask).logits[:, :-1]
    above = logits > logits.gather(2, drawn.input_ids[:, 1:, None])
    return above.sum(2)[drawn.completion_mask[:, 1:]]


@pytest.mark.filterwarnings("ignore:rollout inherits")
def test_truncation_applies_only_when_asked_for_and_never_to_logprobs():
    model = pinned()
    assert ranks_of_drawn(model, sample(model, temperature=3.0)).max() >= 50
    model.generation_config.update(do_sample=True, top_k=3, temperature=0.1)
    drawn = sample(model, temperature=3.0)
    assert ranks_of_drawn(model, drawn).max() == 2
    assert matches_score(model, drawn, 3.0)
    assert ranks_of_drawn(model, sample(model, top_k=2)).max() == 1
    assert ranks_of_drawn(model, sample(model, top_p=1e-6)).max() == 0
    given = transformers.GenerationConfig(do_sample=True, top_k=2)
    assert ranks_of_drawn(model, sample(model, generation_config=given)).max() == 1
    assert given.max_new_tokens is None


def test_the_temperature_shapes_the_sample(model):
    greedy = sample(model, do_sample=False, temperature=2.0)
    assert ranks_of_drawn(model, greedy).max() == 0
    assert matches_score(model, greedy, 2.0)
    assert completions(sample(model, temperature=1e-4)) == completions(greedy)


def test_a_processor_that_works_in_place_does_not_reach_the_logprobs(model):
    def only_even(_, scores):
        scores[:, 1::2] = -torch.inf
        return scores

    drawn = sample(model, logits_processor=[only_even])
    assert (drawn.input_ids[drawn.completion_mask] % 2 == 0).all()
    assert matches_score(model, drawn)


def test_a_row_ends_with_its_closing_token_even_if_that_is_the_padding(model):
    whole = completions(sample(model))
    end = whole[0][2]
    drawn = sample(model, eos_token_id=end, pad_token_id=end)
    assert completions(drawn) == [r[: r.index(end) + 1] if end in r else r for r in whole]
    assert torch.equal(drawn.attention_mask[:, 9:].bool(), drawn.completion_mask[:, 9:])
    assert matches_score(model, drawn)


def test_stop_strings_and_streamers(model):
    whole, words = completions(sample(model, PROMPTS[:1]))[0], tokenizer()
    streamer = transformers.TextIteratorStreamer(words, skip_prompt=True)
    stop = {"stop_strings": [f"w{whole[2]}"], "tokenizer": words, "streamer": streamer}
    assert completions(sample(model, PROMPTS[:1], **stop)) == [whole[:3]]
    assert "".join(streamer) == words.decode(whole[:3])


def test_it_samples_in_evaluation_mode_and_restores_the_mode():
    model = pinned("gpt2", resid_pdrop=0.5)
    expected = completions(sample(model))
    model.train().transformer.h[0].eval()
    assert completions(sample(model)) == expected
    assert model.training
    assert not model.transformer.h[0].training


def test_overlapping_rollouts_all_sample_in_evaluation_mode():
    model = with_lora(pinned(attention_dropout=0.5))
    expected = completions(sample(model))
    model.train()
    first_began, second_began = threading.Event(), threading.Event()

    def first_waits(_, scores):
        first_began.set()
        assert second_began.wait(60)
        return scores

    def second_waits(_, scores):
        second_began.set()
        first.result()
        return scores

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(sample, model, logits_processor=[first_waits])
        assert first_began.wait(60)
        second = sample(model.get_base_model(), logits_processor=[second_waits])
    assert completions(first.result()) == completions(second) == expected
    assert all(module.training for module in model.modules())


@pytest.mark.slow
def test_no_step_leaves_a_tensor_behind(model):
    """Small ones that outlive a step keep the heap from reusing the logits' memory."""
    alive = []

    def count(ids, scores):
        if ids.shape[1] in (12, 22):
            alive.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
        return scores

    sample(model, max_new_tokens=15, top_k=5, return_sampling_mask=True, logits_processor=[count])
    assert alive[1] <= alive[0]


def test_a_seed_keeps_its_tokens_from_release_to_release(model):
    assert completions(sample(model, temperature=0.8, top_k=40)) == [
        [86, 78, 70, 27, 77, 40, 11],
        [61, 49, 45, 56, 41, 94, 68],
        [61, 23, 20, 5, 20, 26, 5],
    ]


@pytest.mark.parametrize("setting", [{"top_k": 1}, {"min_p": 0.5}, {"repetition_penalty": 1.1}])
def test_a_setting_inherited_from_the_checkpoint_is_named(setting):
    model = pinned()
    model.generation_config.update(do_sample=True, top_p=1.0, **setting)
    ((name, value),) = setting.items()
    with pytest.warns(UserWarning, match=f"inherits {name}={value} from"):
        sample(model, max_new_tokens=1)
    with warnings.catch_warnings(action="error"):
        sample(model, max_new_tokens=1, **setting)


def test_outputs_that_the_config_asks_for_are_not_in_the_way():
    model = pinned("qwen3_moe", output_router_logits=True, output_hidden_states=True)
    assert matches_score(model, sample(model))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),
        ("opt", {"ffn_dim": 40, "word_embed_proj_dim": 72}),
        ("gptj", {"rotary_dim": 4}),
    ],
)
def test_a_table_of_positions_is_a_limit(family, changes):
    model = tiny(family, max_position_embeddings=12, **changes)
    drawn = sample(model, max_new_tokens=3)
    attnpin.score(model, drawn.input_ids, drawn.attention_mask)
    sample(model, max_new_tokens=4)  # the last token is never run
    for ends in (None, [1]):  # at once, or else when a row gets there
        with pytest.raises(ValueError, match=r"9 tokens, and would get 5 new.*only 12 positions"):
            sample(model, max_new_tokens=5, eos_token_id=ends, suppress_tokens=[1])
    with pytest.raises(ValueError, match=r"13 tokens.*only 12 positions"):
        attnpin.score(model, sequences(13)[0][None])


@pytest.mark.filterwarnings("ignore:The head of this")
def test_a_model_that_counts_positions_from_its_padding_token():
    config = tiny_config("roberta", is_decoder=True)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    drawn = sample(model, side="right", suppress_tokens=[0])
    scored = attnpin.score(model, *drawn[:2], completion_mask=drawn.completion_mask)
    torch.testing.assert_close(scored, drawn.logprobs)
    logits = model(drawn.input_ids[:1]).logits[0, 8:-1]
    torch.testing.assert_close(scored[0, 9:], attnpin.logprobs(logits, drawn.input_ids[0, 9:]))


def test_rotary_positions_are_not():
    model = pinned(max_position_embeddings=10)
    assert matches_score(model, sample(model))


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"seeds": 3}, TypeError, "seeds is 3.*each prompt"),
        ({"seeds": [1.5, 2, 3]}, TypeError, "seeds"),
        ({"seeds": [1]}, ValueError, "1 entries.*3 prompts"),
        ({"temperature": 0}, ValueError, "temperature is 0"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens is 0"),
        ({"max_new_tokens": 2.0}, TypeError, "max_new_tokens is 2.0"),
        ({"max_new_tokens": 10**9}, ValueError, "only 16777216 positions"),
        ({"num_return_sequences": 10**9}, ValueError, "at most 5592405"),
        ({"seeds": range(10**12)}, ValueError, "1000000000000 entries"),
        ({"output_router_logits": True}, ValueError, "output_router_logits"),
        ({"num_beams": 2}, ValueError, "num_beams is 2"),
        ({"prompt_lookup_num_tokens": 2}, ValueError, "prompt_lookup_num_tokens"),
        ({"output_scores": True}, ValueError, "output_scores"),
        ({"cache_implementation": "paged"}, ValueError, "paged"),
        ({"stop_strings": "w5"}, ValueError, "tokenizer="),
        ({"top_kk": 3}, ValueError, "top_kk"),
        ({"suppress_tokens": list(range(VOCABULARY))}, ValueError, "no token to draw"),
        (
            {"generation_config": transformers.GenerationConfig(do_sample=True, temperature=0.5)},
            ValueError,
            "temperature=0.5.*temperature=1.0",
        ),
    ],
)
def test_bad_keywords(model, keywords, error, words):
    with pytest.raises(error, match=words):
        sample(model, **keywords)


def test_an_empty_prompt_and_a_broken_model():
    model = attnpin.pin(tiny(), INVARIANT)
    with pytest.raises(ValueError, match="Row 1 of input_ids has no token"):
        sample(model, [PROMPTS[0], PROMPTS[0][:0]])
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        sample(model)
