"""`rollout`'s own loop gives what transformers' does, for less work."""

import pytest
import torch
import transformers
from support.models import INVARIANT, padded, pinned, sequences, tiny, with_lora
from sweep.building import build

import attnpin
from attnpin.engine import pages, steps
from attnpin.hf import inputs
from attnpin.kernels import replay
from attnpin.rl import batches

PROMPTS = padded(sequences(40, 3, 32, 3, 17), "left")
ENDS = {"eos_token_id": list(range(50, 58))}


def sample(model, prompts=PROMPTS, **keywords):
    settings = {"max_new_tokens": 36, "seeds": range(len(prompts["input_ids"]))} | keywords
    return attnpin.rollout(model, **prompts, **settings)


def by_transformers(model, **keywords):
    return sample(model, cache=transformers.DynamicCache(config=model.config), **keywords)


def assert_same(first, second):
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each pass of the own loop, replayed or not."""
    sizes, extend = [], pages.Pages.extend

    def counting(self, slots_N, ids_T, counts_N):
        sizes.append(len(ids_T) + int((counts_N == 0).sum()))
        return extend(self, slots_N, ids_T, counts_N)

    monkeypatch.setattr(pages.Pages, "extend", counting)
    return sizes


@pytest.fixture
def replays(monkeypatch):
    played, play = [], replay._play
    monkeypatch.setattr(replay, "_play", lambda *args: played.append(1) or play(*args))
    return played


MODELS = {
    "llama": pinned,
    "bfloat16": lambda: pinned(dtype=torch.bfloat16),
    "windows and sinks": lambda: pinned("gpt_oss"),
    "latent attention": lambda: pinned("deepseek_v3"),
    "gpt2": lambda: pinned("gpt2"),
    "lora": lambda: with_lora(pinned("qwen3")),
    "delta net": lambda: attnpin.pin(build("qwen3_5"), INVARIANT),
    "mamba": lambda: attnpin.pin(build("falcon_h1"), INVARIANT),
    "shared keys": lambda: attnpin.pin(build("gemma4_text"), INVARIANT),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_same_tokens_and_bits_as_transformers_loop(name, replays):
    model, keywords = MODELS[name](), {"num_return_sequences": 3, **ENDS}
    expected = by_transformers(model, **keywords)
    assert len(expected.completion_mask.sum(1).unique()) > 3
    assert not replays
    assert_same(sample(model, **keywords), expected)
    assert replays
    assert_same(sample(model, **keywords, max_rows=4), expected)


SETTINGS = {
    "truncation": {"top_k": 9, "top_p": 0.9, "temperature": 0.7},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    "lengths": {"min_new_tokens": 5, "forced_eos_token_id": 50, "begin_suppress_tokens": [4, 5]},
    "greedy": {"do_sample": False},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_keep_their_meaning_when_rows_start_at_different_times(name):
    model, keywords = pinned(), {**SETTINGS[name], **ENDS, "max_new_tokens": 12}
    found, expected = (
        run(model, return_sampling_mask=True, **keywords, **more)
        for run, more in ((sample, {"max_rows": 2}), (by_transformers, {}))
    )
    assert_same((*found, found.sampling_mask), (*expected, expected.sampling_mask))


class Watcher:
    """A processor, a criterion and a streamer, each of which tells rows apart by their place."""

    def __init__(self):
        self.seen = []

    def process(self, ids, scores):
        self.seen.append(ids.clone())
        return scores + 3 * torch.eye(*scores.shape).roll(10, 1)

    def stop(self, ids, scores):
        return ids.shape[1] - 40 >= 4 + 3 * torch.arange(len(ids))

    def put(self, tokens):
        self.seen.append(tokens.clone())

    def end(self):
        self.seen.append(torch.ones(1))

    def keywords(self):
        return {
            "logits_processor": [self.process],
            "stopping_criteria": [self.stop],
            "streamer": self,
        }


def test_a_callers_processor_criterion_and_streamer_see_the_whole_batch(passes):
    model, ours, theirs = pinned(), Watcher(), Watcher()
    found = sample(model, **ours.keywords(), **ENDS)
    assert passes[-1] < 5
    assert_same(found, by_transformers(model, **theirs.keywords(), **ENDS))
    assert_same(ours.seen, theirs.seen)


@pytest.mark.parametrize(
    ("model", "keywords", "cause"),
    [
        (pinned, {"streamer": Watcher()}, "its Watcher is shown every row"),
        (pinned, {"cache_implementation": "static"}, "cache_implementation is set"),
        (tiny, {}, "isn't pinned with invariant=True"),
    ],
)
def test_a_bound_that_cannot_be_kept_is_refused(model, keywords, cause):
    with pytest.raises(ValueError, match=f"max_rows is 2, .* all 5 rows .*{cause}"):
        sample(model(), max_rows=2, **keywords)


def test_few_tokens_are_run_beyond_those_needed(passes):
    model = pinned()
    sample(model, max_new_tokens=1)  # the first call tests the model
    passes.clear()
    drawn = sample(model, num_return_sequences=8, **ENDS)
    assert passes[0] == 40 + 3 + 32 + 3 + 17
    needed = passes[0] + int(drawn.completion_mask.sum()) - 40
    assert needed <= sum(passes) <= 1.25 * needed


def test_equal_prompts_are_prefilled_once(passes):
    model, (one, other) = pinned(), sequences(9, 5)
    prompts = padded([one, other, one, one], "left")
    drawn = sample(model, prompts, max_new_tokens=1)
    assert passes[-1] == 14
    assert_same(drawn, by_transformers(model, prompts=prompts, max_new_tokens=1))


def test_the_cache_is_bounded_by_the_rows_in_flight(monkeypatch):
    made, init = [], pages.Pages.__init__
    monkeypatch.setattr(
        pages.Pages, "__init__", lambda self, *a: made.append(self) or init(self, *a)
    )
    model, prompts = pinned(num_hidden_layers=1), padded(sequences(*[20] * 200), "left")
    drawn = sample(model, prompts, max_new_tokens=8, max_rows=8, **ENDS)
    assert len(made[-1].layers[0].held[0]) <= 8 + 2
    assert (made[-1].users == 0).all()
    scored = attnpin.score(model, drawn.input_ids, drawn.attention_mask)
    assert torch.equal(scored[drawn.completion_mask], drawn.logprobs[drawn.completion_mask])


def test_a_cache_that_outgrows_its_first_size(monkeypatch):
    monkeypatch.setattr(batches, "_FIRST_TOKENS", 1)
    monkeypatch.setattr(batches, "_PREFILL_TOKENS", 35)
    model = pinned(num_hidden_layers=1)
    assert_same(sample(model, max_new_tokens=80), by_transformers(model, max_new_tokens=80))


CHANGES = {
    "a weight, in place": lambda model: model.lm_head.weight.data.neg_(),
    "a weight's memory": lambda model: setattr(model.lm_head.weight, "data", -model.lm_head.weight),
    "a setting": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "a hook": lambda model: model.model.norm.register_forward_hook(lambda _, __, out: -out),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_replay_misses_no_change_to_the_model(change, replays):
    def run(loop):
        model = pinned()

        def meddle(ids, scores):
            if ids.shape[1] == 45:
                CHANGES[change](model)
            return scores

        return loop(model, max_new_tokens=12, logits_processor=[meddle])

    found = run(sample)
    assert replays
    assert_same(found, run(by_transformers))
    assert not torch.equal(found.input_ids, sample(pinned(), max_new_tokens=12).input_ids)


def test_observers_see_every_step():
    model, shapes = pinned(), []
    sample(model, max_new_tokens=1)
    with attnpin.record() as calls:
        sample(model, max_new_tokens=12)
    assert len(calls) == 2 * 12
    model.model.norm.register_forward_hook(lambda _, __, out: shapes.append(out.shape[:2]))
    sample(model, max_new_tokens=12)
    assert shapes == [(5, 40)] + [(5, 1)] * 11


def test_a_model_that_fails_the_self_test_gets_transformers_loop(monkeypatch):
    model = pinned("gpt2")
    monkeypatch.setattr(steps.flat, "first_position", lambda root: 1)
    assert "counts positions" in steps.objection(model, model)
    assert_same(sample(model, max_new_tokens=4), by_transformers(model, max_new_tokens=4))


def test_under_autocast(replays):
    model = pinned()
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(sample(model, max_new_tokens=12), by_transformers(model, max_new_tokens=12))
    assert replays


def test_a_progress_bar_counts_finished_rows(capsys):
    sample(pinned(), max_new_tokens=3, progress=True, max_rows=2)
    printed = capsys.readouterr()
    assert (printed.out, "5/5" in printed.err) == ("", True)


def test_score_runs_no_padding_and_nothing_past_the_last_token_wanted(monkeypatch):
    model, batch, sizes = pinned(), padded(sequences(30, 4, 11)), []
    complete = inputs.complete

    def counting(arguments, traits, *rest):
        sizes.extend([arguments["input_ids"].numel()] * traits.innermost)
        return complete(arguments, traits, *rest)

    monkeypatch.setattr(inputs, "complete", counting)
    scored = attnpin.score(model, **batch)
    attnpin.score(model, **batch, completion_mask=(torch.arange(30) < 8).expand(3, -1))
    assert sizes == [29 + 3 + 10, 7 + 3 + 7]
    model.model.norm.register_forward_hook(lambda *_: None)  # which expects a row for each
    assert torch.equal(attnpin.score(model, **batch), scored)
    assert sizes[-1] == 90


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["bfloat16", "windows and sinks", "delta net"])
def test_a_cuda_graph_has_eagers_bits(name, monkeypatch):
    model, played, play = MODELS[name]().cuda(), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: played.append(1) or play(self))
    assert_same(sample(model, **ENDS), by_transformers(model, **ENDS))
    assert played


@pytest.mark.slow
def test_inference_mode_changes_nothing(replays):
    model = pinned(dtype=torch.bfloat16)
    with torch.inference_mode():
        drawn = sample(model, max_new_tokens=14)
    assert replays
    assert_same(drawn, by_transformers(model, max_new_tokens=14))
