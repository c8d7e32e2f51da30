"""What every host's engine must do. `make test-sglang` runs SGLang's half."""

import pytest
import torch
from support.engines import loaded, train, trainers
from support.hosts import on_each_host
from support.hybrids import HYBRIDS
from support.models import FAMILIES, INVARIANT, sequences, with_lora

import attnpin

pytestmark = pytest.mark.exhaustive
EXPERTS_AND_STATES = ["qwen3_moe", "qwen3_5_text"]
CASES = [(family, "float32") for family in (*FAMILIES, *HYBRIDS)]
CASES += [(family, "bfloat16") for family in ("gpt_oss", "qwen3_5_text")]


def assert_exact_under_load(engine, model):
    """More requests than run at once, long and short, twice. Two share a prefix with the first."""
    prompts = [row.tolist() for row in sequences(21, 3, 9, 1, 6)]
    for late in prompts[2::2]:
        late[:0] = prompts[0][:13]
    temperatures, counts = [0.0, 0.7, 1.0, 1.3, 0.7], [3, 9, 10, 11, 12]
    batch = engine.sample(prompts, temperatures, counts, whole=[0])
    batch += engine.sample([x.prompt + x.tokens for x in batch[-2:]], [0.9, 1.0], [3, 3])
    assert sum(len(drawn.logprobs) for drawn in batch) == 20 + sum(counts) + 6
    for drawn in batch:
        assert drawn.logprobs == drawn.scored(model)
    return batch


@pytest.mark.parametrize(("family", "dtype"), CASES)
@on_each_host
def test_sampled_and_prompt_logprobs_equal_scores(tmp_path, host, family, dtype):
    model = trainers(tmp_path, family, getattr(torch, dtype))
    with host.started(tmp_path) as engine:
        batch = assert_exact_under_load(engine, model)
        engine.update(train(model))
        assert engine.is_exact(model)
    # vLLM keeps prefixes by pages, which may be longer than these, and none for short windows.
    if host.name == "sglang" or family not in (*HYBRIDS, "mistral"):
        assert any(drawn.cached for drawn in batch)
    if dtype == "float32":  # the control: the stock model is close, and no more
        eager = loaded(tmp_path)
        eager.set_attn_implementation("eager")  # SDPA drops a softcap
        sampled, stock = batch[0].logprobs, batch[0].scored(eager)
        assert sampled != stock
        assert sampled == pytest.approx(stock, abs=1e-4)


@on_each_host
def test_preemption_changes_nothing(tmp_path, host):
    model, prompts = trainers(tmp_path), [row.tolist() for row in sequences(7, 7, 6)]
    with host.started(tmp_path, cramped=True) as engine:
        batch = engine.sample(prompts, [0.7, 1.0, 1.2], [24] * 3, whole=[0, 1, 2])
        assert engine.has_preempted()
    assert all(drawn.logprobs == drawn.scored(model) for drawn in batch)


@pytest.mark.parametrize("family", EXPERTS_AND_STATES)
@on_each_host
def test_tensor_parallelism(tmp_path, host, family):
    model = trainers(tmp_path, family)
    with host.started(tmp_path, ranks=2) as engine:
        assert_exact_under_load(engine, model)
        engine.update(train(model))
        assert engine.is_exact(model)


@on_each_host
def test_updates_bring_weights_bans_adapters_and_autocast(tmp_path, host):
    model = trainers(tmp_path, dtype=torch.bfloat16)
    with host.started(tmp_path) as engine:
        assert engine.is_exact(model)
        assert not engine.is_exact(train(model))
        banned = list(range(20, 90))
        engine.update(model, banned_tokens=banned)
        assert engine.is_exact(model, banned_tokens=banned)
        assert not engine.is_exact(model)
        engine.update(model := with_lora(model), banned_tokens=[])
        assert engine.is_exact(model)
        engine.update(train(model), adapters_only=True)
        assert engine.is_exact(model)
        with torch.autocast("cpu", torch.bfloat16):
            engine.update(model)
            assert engine.is_exact(model)


@on_each_host
def test_a_wrong_update_changes_nothing_or_stops_the_engine(tmp_path, host):
    model = trainers(tmp_path)
    with host.started(tmp_path) as engine:
        with pytest.raises(ValueError, match=r"intermediate_size|in the update"):
            engine.update(trainers(tmp_path / "other", intermediate_size=56))
        assert engine.is_exact(model)
        hook = model.model.norm.register_forward_hook(lambda _, __, out: out * 1.01)
        with pytest.raises(ValueError, match="logits differ from the trainer's"):
            engine.update(model)
        with pytest.raises(ValueError, match="logits differ from the trainer's"):
            engine.is_exact(model)
        hook.remove()
        engine.update(train(model))
        assert engine.is_exact(model)


@on_each_host
def test_options_at_start_up(tmp_path, host):
    trainers(tmp_path)
    model = attnpin.pin(with_lora(loaded(tmp_path)), INVARIANT)
    model.save_pretrained(tmp_path / "adapter")
    with host.started(tmp_path, adapter=str(tmp_path / "adapter"), banned_tokens=[1, 2]) as engine:
        assert engine.is_exact(model, banned_tokens=[1, 2])
