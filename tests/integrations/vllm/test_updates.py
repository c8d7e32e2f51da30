import copy
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.engines import (
    compiling,
    engine,
    is_exact,
    loaded,
    params,
    prompts,
    saved,
    train,
    trainers,
)
from support.hybrids import hybrid
from support.isolation import isolated
from support.models import INVARIANT, pinned, tiny, with_lora

import attnpin
from attnpin.engine.sending import Update
from attnpin.integrations.vllm import update_weights
from attnpin.integrations.vllm.clients import client_for

pytestmark = pytest.mark.slow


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
        by_pattern = r".*language_model.*\.(q_proj|down_proj)"
        update_weights(llm, model := with_lora(train(model), target_modules=by_pattern))
        assert is_exact(llm, model)
    model = with_lora(attnpin.pin(auto.from_pretrained(tmp_path), INVARIANT))
    model.save_pretrained(adapter := str(tmp_path / "adapter"))
    with engine(tmp_path, additional_config={"attnpin": {"adapter": adapter}}) as llm:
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
        r"rms_norm_eps: 0\.1 in the trainer, 1e-06 in the engine": pinned(rms_norm_eps=0.1),
        "hidden_act: gelu in the trainer, silu in the engine": pinned(hidden_act="gelu"),
        "not plain LoRA": with_lora(tiny(), task_type="CAUSAL_LM", alora_invocation_tokens=[5]),
        "merged or disabled": with_lora(pinned()),
    }
    refused["merged or disabled"].merge_adapter()
    with engine(tmp_path) as llm:
        for message, other in refused.items():
            with pytest.raises(ValueError, match=message):
                update_weights(llm, train(other))
        mixed = pytest.raises(ValueError, match=r"bfloat16 weights under torch\.float16 autocast")
        with torch.autocast("cpu", torch.float16), mixed:
            update_weights(llm, pinned(dtype=torch.bfloat16))
        with pytest.raises(ValueError, match="the model has no adapter"):
            update_weights(llm, model, adapters_only=True)
        with pytest.raises(ValueError, match=r"down_proj\.weight and 13 other tensors differ"):
            update_weights(llm, with_lora(pinned(), init_lora_weights="pissa"), adapters_only=True)
        with pytest.raises(ValueError, match="bias is trained too"):
            update_weights(llm, with_lora(pinned("qwen2"), bias="all"), adapters_only=True)
        with pytest.raises(TypeError, match=r"engine is 'localhost:8000'; it must be a vllm\.LLM"):
            update_weights("localhost:8000", model)
        assert is_exact(llm, model)

        llm.llm_engine.add_request("running", prompts(9)[0], params())
        llm.llm_engine.step()
        with pytest.raises(RuntimeError, match="running requests"):  # a host that doesn't pause
            Update(model, adapters_only=False).announce(client_for(llm))


@isolated
def test_an_engine_that_fails_its_proof_refuses_requests_until_one_succeeds(tmp_path):
    model = trainers(tmp_path)
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    hooked = pinned()
    hooked.model.norm.register_forward_hook(lambda module, args, out: out * 1.001)
    with engine(tmp_path) as llm:
        for other, cause in [(hooked, "look for hooks"), (pinned(rope_parameters=yarn), "yarn")]:
            with pytest.raises(ValueError, match=f"(?s)logits differ from the trainer's.*{cause}"):
                update_weights(llm, other)
            with pytest.raises(ValueError, match="so it won't sample"):
                is_exact(llm, model)
            update_weights(llm, train(model))
            assert is_exact(llm, model)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@isolated
def test_float32_master_weights_under_autocast(tmp_path, family):
    saved(tmp_path, family, torch.bfloat16)
    model = attnpin.pin(loaded(tmp_path), INVARIANT)
    with engine(tmp_path) as llm, torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        update_weights(llm, train(model))
        assert is_exact(llm, model)
        (held,) = llm.apply_model(lambda wrapper: wrapper.body.model.lm_head.weight.dtype)
    assert held == torch.bfloat16


@isolated
def test_every_kind_of_lora_as_it_is_at_the_time(tmp_path):
    base = trainers(tmp_path, "qwen3_moe")
    kinds = [
        {"target_modules": r".*\.1\..*\.(q|o)_proj", "rank_pattern": {"o_proj": 2}},
        {"target_modules": ["q_proj"], "trainable_token_indices": list(range(2, 50))},
        {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]},
        {"target_modules": ["q_proj"], "use_dora": True},
    ]
    with engine(tmp_path) as llm:
        for kind in kinds:
            model = train(with_lora(copy.deepcopy(base), **kind))
            assert not is_exact(llm, model)
            update_weights(llm, model, adapters_only=True)
            assert is_exact(llm, model)
        with peft.helpers.rescale_adapter_scale(model, 0.5):
            update_weights(llm, model, adapters_only=True)
            assert is_exact(llm, model)
        assert not is_exact(llm, model)


@isolated
def test_adapters_alone_bring_a_router_bias_that_has_moved(tmp_path):
    model = with_lora(trainers(tmp_path, "deepseek_v3"), target_modules=["o_proj"])
    with engine(tmp_path) as llm:
        update_weights(llm, model)
        for name, bias in model.named_buffers():
            if name.endswith("correction_bias"):
                bias.copy_(torch.linspace(-1, 1, len(bias)))
        assert not is_exact(llm, model)
        update_weights(llm, model, adapters_only=True)
        assert is_exact(llm, model)


@isolated
def test_load_weights_takes_what_vllms_own_models_do(tmp_path):
    """A checkpoint's names for each expert, and float32 master weights."""
    model = trainers(tmp_path, "qwen3_moe", torch.bfloat16)
    with engine(tmp_path) as llm:
        train(model).save_pretrained(tmp_path / "later")
        tensors = {k: x.float() for k, x in load_file(tmp_path / "later/model.safetensors").items()}
        assert "model.layers.0.mlp.experts.5.up_proj.weight" in tensors
        assert llm.apply_model(lambda x: x.load_weights(tensors.items())) == [
            set(model.state_dict())
        ]
        assert is_exact(llm, model)


@isolated
def test_the_first_update_after_a_deep_sleep_runs_nothing_on_the_discarded_weights(tmp_path):
    def discard(wrapper):
        for weight in wrapper.parameters():
            weight.data.fill_(torch.nan)
        wrapper.served.weights.note_discarded()

    model = with_lora(trainers(tmp_path))
    with engine(tmp_path) as llm:
        llm.apply_model(discard)
        with pytest.raises(ValueError, match="Leave out adapters_only this once"):
            update_weights(llm, model, adapters_only=True)
        update_weights(llm, model)
        assert is_exact(llm, model)


@isolated
def test_a_head_that_the_host_wraps_must_give_the_same_logits(tmp_path):
    def wrap(wrapper, scale):
        wrapper.compute_logits = lambda hidden: wrapper.served.logits(hidden) * scale

    model = trainers(tmp_path)
    with engine(tmp_path) as llm:
        llm.apply_model(partial(wrap, scale=1))
        assert is_exact(llm, model)
        llm.apply_model(partial(wrap, scale=2))
        with pytest.raises(attnpin.InvarianceError, match="wrapped the model's compute_logits"):
            is_exact(llm, model)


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
@compiling
@isolated
def test_compiled_code_sees_new_weights_and_gives_way_to_new_adapters(tmp_path):
    model = trainers(tmp_path, num_hidden_layers=1)
    with engine(tmp_path, compilation_config={"mode": 3}) as llm:
        update_weights(llm, train(model))
        assert is_exact(llm, model)
        assert llm.apply_model(lambda model: model.body.do_not_compile) == [False]
        update_weights(llm, model := with_lora(model))
        assert is_exact(llm, model)
