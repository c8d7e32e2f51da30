"""The sweep's judge passes a right model, and catches each kind of planted fault."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import attnpin

sys.path.append(str(Path(__file__).parents[1] / "scripts"))

from sweep import page, reporting
from sweep.building import CAUSAL, IMAGE_TEXT, build
from sweep.images import image_inputs
from sweep.judging import judge
from sweep.outcomes import Outcome, Result
from sweep.running import run_all

pytestmark = pytest.mark.slow


def judged(plant, model_type="llama"):
    """The result when `plant(model, policy)` stands in for `pin`."""

    def pin(model, policy):
        plant(model, policy)
        return model

    return judge(build(model_type), model_type, CAUSAL, pin)


def steps(result, verdict):
    return [outcome.step for outcome in result.outcomes if outcome.verdict == verdict]


def test_llama_is_exact():
    result = judged(attnpin.pin)
    assert (result.verdict, result.outcomes) == ("exact", [])


def test_a_model_left_unpinned_is_wrong():
    result = judged(lambda model, policy: None)
    assert result.verdict == "wrong"
    assert {"left padding", "generate", "rollout", "holes"} <= set(steps(result, "wrong"))


def test_a_model_that_equals_only_itself_is_wrong():
    def drop_softcap(model, policy):
        model.model.layers[0].self_attn.attn_logit_softcapping = None
        attnpin.pin(model, policy)

    result = judged(drop_softcap, "gemma2")
    assert steps(result, "wrong") == ["forward", "native: forward"]


def test_a_leak_under_a_backend_alone_is_wrong():
    def leak(model, policy):
        attnpin.pin(model, policy)
        if policy == "native":
            model.model.norm.register_forward_hook(lambda _, __, out: out + earlier(out) / 1000)

    def earlier(hidden):  # reaches further back than any row is long
        return torch.nn.functional.pad(hidden, (0, 0, 16, 0))[:, :-16]

    result = judged(leak)
    assert result.verdict == "wrong"
    assert "native: packing by position_ids" in steps(result, "wrong")
    assert "native: forward" not in steps(result, "wrong")


def test_an_error_that_attnpin_did_not_raise_is_a_crash():
    def trip(module, args):
        raise ValueError("planted")

    def plant(model, policy):
        attnpin.pin(model, policy).model.norm.register_forward_pre_hook(trip)

    result = judged(plant)
    assert result.verdict == "crashed"
    assert result.outcomes[0].cause == "ValueError: planted"
    assert result.outcomes[0].frames[-1].endswith(" trip")


def test_a_refusal_has_its_cause():
    result = judged(lambda model, policy: attnpin.pin(model.double(), policy))
    assert result.verdict == "refused"
    assert "float64" in result.outcomes[0].cause


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_dies_or_hangs_is_a_crash():
    def misbehave(name, kind):
        if name == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60 * (name == "hangs"))
        return Result(name, kind, "exact")

    results = run_all(misbehave, [("dies", CAUSAL), ("works", CAUSAL)], jobs=2, seconds=60)
    assert {r.model_type: r.verdict for r in results} == {"dies": "crashed", "works": "exact"}
    (hung,) = run_all(misbehave, [("hangs", CAUSAL)], jobs=1, seconds=1)
    assert (hung.verdict, hung.outcomes[0].cause) == ("crashed", "took more than 1 s")


def test_shrinking_keeps_each_kind_of_layer():
    config = build("llama4_text").config
    assert config.layer_types == ["chunked_attention", "full_attention"]
    assert config.attention_chunk_size < 10
    assert build("deepseek_v32").config.mlp_layer_types == ["dense", "sparse"]


def test_a_model_that_stays_large_is_not_allocated():
    with pytest.raises(ValueError, match="embed_tokens"):
        build("llama", vocab_size=10**10)


def test_images_differ_in_size_and_number():
    model = build("qwen3_vl")
    inputs = image_inputs(model)
    assert (inputs["input_ids"] == model.config.image_token_id).sum(1).tolist() == [8, 3, 0, 4]
    assert model(**inputs).logits.isfinite().all()


def test_results_are_kept_and_grouped_by_cause(tmp_path):
    def refused(name):
        cause = f"model.{name} (Mixer) calls cumsum(float32[2, 3]), which is unknown. Pin less."
        return Result(name, CAUSAL, "refused", outcomes=[Outcome("forward", "refused", cause)])

    results = [refused("a"), refused("b"), Result("c", IMAGE_TEXT, "exact", "exact")]
    reporting.save(results, tmp_path / "sweep.json")
    assert reporting.load(tmp_path / "sweep.json") == results
    text = page.markdown(results)
    assert "| refused | calls `cumsum` | `a`, `b` |" in text
    assert "| exact | with images | `c` |" in text
