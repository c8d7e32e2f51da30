import copy

import pytest
import torch
import transformers
from support.engines import engine, is_exact, loaded, params, prompts, saved, trainers
from support.hybrids import hybrid
from support.isolation import isolated
from support.models import INVARIANT, pinned, tiny, with_lora

import attnpin
from attnpin.integrations.vllm import update_weights

pytestmark = pytest.mark.slow


def train(model):
    """As a step would. Prompts are the same each time, so a stale prefix cache would show."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


def load_weights(llm, tensors):
    """As TRL and verl do."""
    for pair in tensors:
        llm.apply_model(lambda model, pair=pair: model.load_weights([pair]))
    llm.reset_prefix_cache()


@pytest.mark.parametrize(
    ("runner", "family"),
    [
        ("standalone", "gpt_oss"),
        ("standalone", "deepseek_v3"),
        ("standalone", "gpt2"),
        ("triton", "llama"),
    ],
)
@isolated
def test_whole_updates(tmp_path, runner, family):
    model = trainers(tmp_path, family)
    with engine(tmp_path) as llm:
        assert is_exact(llm, model)
        assert not is_exact(llm, train(model))
        update_weights(llm, model)
        assert is_exact(llm, model)


@isolated
def test_adapters_stay_unmerged_and_can_be_changed(tmp_path):
    base = trainers(tmp_path)
    with engine(tmp_path) as llm:
        model = with_lora(copy.deepcopy(base), modules_to_save=["norm"])
        model.add_adapter("ref", model.peft_config["default"])
        update_weights(llm, model, adapters_only=True)
        assert is_exact(llm, model)
        update_weights(llm, train(model), adapters_only=True)
        assert is_exact(llm, model)

        other = with_lora(copy.deepcopy(base), r=2, use_rslora=True, target_modules=["q_proj"])
        update_weights(llm, other, adapters_only=True)
        assert is_exact(llm, other)

        update_weights(llm, copy.deepcopy(other).merge_and_unload())
        assert not is_exact(llm, other)
        update_weights(llm, base)
        assert is_exact(llm, base)


@isolated
def test_the_engine_follows_the_trainers_autocast_head_and_tables(tmp_path):
    model = with_lora(trainers(tmp_path, dtype=torch.bfloat16, tie_word_embeddings=True))
    with engine(tmp_path) as llm:
        update_weights(llm, model)
        assert is_exact(llm, model)
        with torch.autocast("cpu", torch.bfloat16):
            assert not is_exact(llm, model)
            update_weights(llm, model)
            assert is_exact(llm, model)
        update_weights(llm, model.to(torch.bfloat16))  # which rounds the rotary frequencies too
        assert is_exact(llm, model)
        model.lm_head.float()
        update_weights(llm, model)
        assert is_exact(llm, model)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@isolated
def test_a_vision_model_serves_text(tmp_path, family):
    text = (hybrid if family == "qwen3_5" else tiny)(f"{family}_text").config
    tower = {"hidden_size": 16, "intermediate_size": 16, "image_size": 4, "patch_size": 2}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 1, "depth": 1, "num_heads": 1}
    config = transformers.AutoConfig.for_model(
        family, text_config=text.to_dict(), vision_config=tower | {"out_hidden_size": 72}
    )
    auto = transformers.AutoModelForImageTextToText
    auto.from_config(config).save_pretrained(tmp_path)
    model = attnpin.pin(auto.from_pretrained(tmp_path), INVARIANT)
    with engine(tmp_path) as llm:
        assert is_exact(llm, model)
        update_weights(llm, model := with_lora(train(model)))
        assert is_exact(llm, model)


@isolated
def test_vllms_own_ways_of_loading(tmp_path):
    model = trainers(tmp_path, "deepseek_v3", tie_word_embeddings=True)
    with engine(tmp_path, load_format="dummy") as llm:
        load_weights(llm, model.named_parameters())
        with pytest.raises(ValueError, match=r"left out \S+e_score_correction_bias"):
            llm.collective_rpc("_check_whole")
        load_weights(llm, model.named_buffers())
        assert is_exact(llm, model)
        load_weights(llm, sorted(train(model).state_dict().items()))
        assert is_exact(llm, model)

        llm.collective_rpc("reload_weights", args=(train(model).state_dict().items(),))
        llm.reset_prefix_cache()
        assert is_exact(llm, model)
        train(model).save_pretrained(tmp_path / "later")
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "later")})
        llm.reset_prefix_cache()
        assert is_exact(llm, model)


@isolated
def test_a_bad_update_is_refused_and_changes_nothing(tmp_path):
    model = trainers(tmp_path)
    refused = {
        r"has no tensor named model\.layers\.2": pinned(num_hidden_layers=3),
        r"lacks model\.layers\.1\.\S+ and 8 other": pinned(num_hidden_layers=1),
        r"lacks lm_head\.weight\.": pinned(tie_word_embeddings=True),
        r"is \[96, 72\] in the update and \[104, 72\]": pinned(intermediate_size=96),
        r"computes in torch\.bfloat16, and the engine in torch\.float32": pinned(
            dtype=torch.bfloat16
        ),
        "merged or disabled": with_lora(pinned()),
    }
    refused["merged or disabled"].merge_adapter()
    with engine(tmp_path) as llm:
        for message, other in refused.items():
            with pytest.raises(ValueError, match=message):
                update_weights(llm, train(other))
        with torch.autocast("cpu"), pytest.raises(ValueError, match=r"float32 weights under"):
            update_weights(llm, model)
        with pytest.raises(ValueError, match="the model has no adapter"):
            update_weights(llm, model, adapters_only=True)
        with pytest.raises(ValueError, match="bias is trained too"):
            update_weights(llm, with_lora(pinned("qwen2"), bias="all"), adapters_only=True)
        with pytest.raises(ValueError, match=r"float64 in the update, which .* would round"):
            load_weights(llm, [("model.norm.weight", torch.ones(72, dtype=torch.float64))])
        with pytest.raises(TypeError, match=r"engine is 'localhost:8000'; it must be a vllm\.LLM"):
            update_weights("localhost:8000", model)
        assert is_exact(llm, model)

        llm.llm_engine.add_request("running", prompts(9)[0], params())
        llm.llm_engine.step()
        with pytest.raises(RuntimeError, match="running requests"):
            update_weights(llm, model)


@pytest.mark.parametrize("left_out", ["model.norm.weight", "model.embed_tokens.weight"])
@isolated
def test_an_engine_with_half_an_update_does_not_sample(tmp_path, left_out):
    trainers(tmp_path, tie_word_embeddings=True)
    tied = left_out == "model.norm.weight"  # or else the head overwrites the embeddings
    tensors = train(pinned(tie_word_embeddings=tied)).state_dict()
    with engine(tmp_path) as llm:
        load_weights(
            llm, [pair for pair in tensors.items() if pair[0] != "model.norm.weight" or not tied]
        )
        with pytest.raises(ValueError, match=f"left out {left_out}"):
            llm.generate(prompts(3), params(), use_tqdm=False)


@isolated
def test_a_lock_file_and_an_adapter_at_start_up(tmp_path):
    model = with_lora(attnpin.pin(saved(tmp_path), INVARIANT))
    model.save_pretrained(tmp_path / "adapter")
    attnpin.write_lock(model, tmp_path / "run.lock")
    options = {"lock": str(tmp_path / "run.lock"), "adapter": str(tmp_path / "adapter")}
    with engine(tmp_path, additional_config={"attnpin": options}) as llm:
        assert is_exact(llm, model)
        update_weights(llm, train(model), adapters_only=True)
        assert is_exact(llm, model)
    del options["adapter"]
    with pytest.raises(attnpin.InvarianceError, match="doesn't match the lock file"):
        engine(tmp_path, additional_config={"attnpin": options}).__enter__()
    attnpin.write_lock(attnpin.pin(loaded(tmp_path), "native"), tmp_path / "run.lock")
    with pytest.raises(attnpin.InvarianceError, match="written without invariant=True"):
        engine(tmp_path, additional_config={"attnpin": options}).__enter__()


@pytest.mark.exhaustive
@isolated
def test_compiled_code_sees_new_weights_and_gives_way_to_new_adapters(tmp_path):
    model = trainers(tmp_path, num_hidden_layers=1)
    with engine(tmp_path, compilation_config={"mode": 3}) as llm:
        update_weights(llm, train(model))
        assert is_exact(llm, model)
        assert llm.apply_model(lambda model: model.body.do_not_compile) == [False]
        update_weights(llm, model := with_lora(model))
        assert is_exact(llm, model)
