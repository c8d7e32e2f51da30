import json
import os
import subprocess
import sys
from importlib.metadata import entry_points

import pytest
import torch
from support.engines import (
    ON_0_24,
    SMALL,
    after_0_24,
    both_logprobs,
    compiling,
    engine,
    generate,
    is_exact,
    params,
    prompts,
    saved,
    trainers,
)
from support.isolation import isolated
from support.models import VOCABULARY

import attnpin
import attnpin_vllm

ENGINES = {
    "quantization='fp8' rounds": {"quantization": "fp8", "dtype": "bfloat16"},
    "cache_dtype='fp8' rounds": {"kv_cache_dtype": "fp8"},
    "speculative decoding": {
        "speculative_config": {
            "method": "ngram",
            "num_speculative_tokens": 2,
            "prompt_lookup_max": 2,
        }
    },
    "enable_lora.*update_weights": {"enable_lora": True},
    "tensor parallelism runs eagerly": {
        "tensor_parallel_size": 2,
        "compilation_config": {"mode": 3},
    },
    "load_format='sharded_state'": {"load_format": "sharded_state"},
    "worker_cls would displace": {"worker_cls": "vllm.v1.worker.cpu_worker.CPUWorker"},
    "mode STOCK_TORCH_COMPILE": {"compilation_config": {"mode": 1}},
    "sets emulate_precision_casts to False": {
        "compilation_config": {
            "mode": 3,
            "inductor_compile_config": {"emulate_precision_casts": False},
        }
    },
    r"additional_config\['attnpin'\] is {'lok'": {"additional_config": {"attnpin": {"lok": "x"}}},
}


def configured(folder, **changes):
    from vllm import EngineArgs

    return EngineArgs(str(folder), **SMALL | changes).create_engine_config()


@pytest.mark.slow
@isolated
def test_engines_that_could_not_be_exact_are_refused_by_name(tmp_path):
    saved(tmp_path)
    for message, changes in ENGINES.items():
        with pytest.raises((attnpin.InvarianceError, ValueError), match=message):
            configured(tmp_path, **changes)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(attnpin.InvarianceError, match="quantised checkpoint"):
        configured(tmp_path)


@pytest.mark.exhaustive  # vLLM starts a process to look at each of its own models
@isolated
def test_vllms_own_models_are_refused(tmp_path):
    saved(tmp_path)
    with pytest.raises(attnpin.InvarianceError, match="model_impl='transformers'"):
        configured(tmp_path, model_impl="transformers")
    with pytest.raises(attnpin.InvarianceError, match="architecture='GPT2LMHeadModel'"):
        configured(tmp_path, hf_overrides={"architectures": ["GPT2LMHeadModel"]})


@pytest.mark.slow
@compiling
@isolated
def test_compiling_gets_the_options_that_keep_the_bits(tmp_path):
    from attnpin.integrations.transformers import EXACT_OPTIONS

    saved(tmp_path)
    assert configured(tmp_path).compilation_config.mode == 0  # on a CPU, unless asked for
    compilation = configured(tmp_path, compilation_config={"mode": 3}).compilation_config
    assert compilation.backend == "inductor"
    assert EXACT_OPTIONS.items() <= compilation.inductor_compile_config.items()


@pytest.mark.slow
@isolated
def test_requests_that_score_could_not_follow_are_refused_by_name(tmp_path):
    model = trainers(tmp_path)
    refused = {"repetition_penalty": 1.2, "logit_bias": {3: 1.0}, "top_p": 0.9, "top_k": 5}
    with engine(tmp_path) as llm:
        for name, value in refused.items():
            with pytest.raises(Exception, match=f"This request has {name}, "):
                generate(llm, prompts(3), params(**{name: value}))
            (output,) = generate(llm, prompts(3), params(**{name: value}, logprobs=None))
            assert len(output.outputs[0].token_ids) == 5
        assert is_exact(llm, model)


@pytest.mark.slow
@after_0_24
@isolated
def test_no_mask_comes_back_where_nothing_is_truncated(tmp_path):
    model = trainers(tmp_path)
    with engine(tmp_path, return_sampling_mask=True) as llm:
        outputs = generate(llm, prompts(3), params(top_k=VOCABULARY))
    mask = outputs[0].outputs[0].sampling_mask
    assert mask is None or not any(mask.token_ids)
    outputs[0].outputs[0].sampling_mask = None
    assert torch.equal(*both_logprobs(model, outputs))


@pytest.mark.slow
@isolated
def test_a_checkpoint_with_a_tensor_missing_is_refused(tmp_path):
    saved(tmp_path).model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks 1 of .* such as lm_head\.weight"):
        engine(tmp_path).__enter__()


@pytest.mark.skipif(not ON_0_24, reason="later releases have these")
@isolated
def test_what_vllm_0_24_lacks_is_refused_by_name(tmp_path):
    saved(tmp_path)
    for message, changes in {
        "logprobs mode 'raw_logits'": {"logprobs_mode": "raw_logits"},
        "routed experts": {"enable_return_routed_experts": True},
        "drops roundings": {"compilation_config": {"mode": 3}},
    }.items():
        with pytest.raises((attnpin.InvarianceError, ValueError), match=message):
            configured(tmp_path, **changes)
    with engine(tmp_path) as llm, pytest.raises(ValueError, match="has no return_sampling_mask"):
        generate(llm, prompts(3), params(top_p=0.9))


@pytest.mark.parametrize("version", ["0.23.0", "0.25.1", "0.34.0", "0.37.0"])
def test_an_untested_vllm_is_refused(monkeypatch, version):
    monkeypatch.setenv("ATTNPIN_VLLM", "1")
    monkeypatch.setattr(attnpin_vllm, "_version", lambda: version)
    with pytest.raises(RuntimeError, match=rf"vLLM 0\.24, 0\.35, 0\.36, and this is {version}"):
        attnpin_vllm.register()
    monkeypatch.setenv("ATTNPIN_VLLM", "2")
    with pytest.raises(ValueError, match="ATTNPIN_VLLM is '2'"):
        attnpin_vllm.register()


def test_without_the_variable_the_entry_points_do_and_import_nothing():
    groups = ("vllm.general_plugins", "vllm.platform_plugins")
    targets = [entry_points(group=group)["attnpin"].value for group in groups]
    assert targets == ["attnpin_vllm:register", "attnpin_vllm:platform"]
    program = (
        "import sys; before = set(sys.modules); import attnpin_vllm as plugin; "
        "results = plugin.register(), plugin.platform(); "
        "new = {name.split('.')[0] for name in set(sys.modules) - before}; "
        "print(*results, new - sys.stdlib_module_names)"
    )
    variables = {name: value for name, value in os.environ.items() if name != "ATTNPIN_VLLM"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert printed.strip() == "None None {'attnpin_vllm'}"
