"""What only SGLang has: its kinds of logprobs, its own updates, its settings and its requests."""

import asyncio
import copy
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.engines import train, trainers
from support.meshes import free_port
from support.models import VOCABULARY, with_lora
from support.sglang_engines import Drawn, engine, forked, is_exact, params

import attnpin
from attnpin.integrations.sglang import update_weights

PROMPT = [5, 6, 7, 8, 9]


def raw(started, **fields):
    """With the fields that only the server's route takes."""
    from sglang.srt.managers.io_struct import GenerateReqInput

    outputs = started.tokenizer_manager.generate_request(GenerateReqInput(**fields), None)
    return started.loop.run_until_complete(anext(outputs))


def table(model, ids, temperature=1.0):
    """The logprob of every token after those."""
    logits = model(torch.tensor([ids])).logits[0, -1].expand(VOCABULARY, -1)
    return attnpin.logprobs(logits, torch.arange(VOCABULARY), temperature=temperature).tolist()


def send(started, tensors, **keywords):
    started.begin_weight_update()
    reply = started.update_weights_from_tensor(list(tensors), **keywords)
    started.end_weight_update()
    return reply


@forked
def test_every_kind_of_logprob_is_exact_and_draws_follow_them(tmp_path):
    model = trainers(tmp_path)
    os.environ["SGLANG_LOGPROB_CHUNK_SIZE"] = "3"  # so that a prompt's come in chunks
    asked = {"return_logprob": True, "top_logprobs_num": 3, "token_ids_logprob": [2, 50]}
    with engine(tmp_path, skip_tokenizer_init=False, max_running_requests=32) as started:
        cut = params(temperature=0.5, top_k=4, min_new_tokens=2)
        info = started.generate(None, cut, PROMPT, logprob_start_len=0, **asked)["meta_info"]
        scored = started.generate(None, params(max_new_tokens=0), PROMPT, **asked)["meta_info"]
        masked = raw(started, input_ids=PROMPT, sampling_params=cut, return_sampling_mask=True)
        many = started.generate(None, params(max_new_tokens=1, temperature=0.3), [PROMPT] * 400)
    for kind in ("top", "token_ids"):
        for found, expected in [
            (info[f"output_{kind}_logprobs"][0], table(model, PROMPT, 0.5)),
            (info[f"input_{kind}_logprobs"][3], table(model, PROMPT[:3])),
            (scored[f"output_{kind}_logprobs"][0], table(model, PROMPT)),
        ]:
            assert len(found) > 1
            assert all(value == expected[token] for value, token, _ in found)

    ids = torch.tensor([PROMPT + masked["output_ids"]])
    mask = torch.full((*ids.shape, 4), -1)
    mask[0, 5:] = torch.tensor(masked["meta_info"]["output_token_sampling_mask"])
    expected = attnpin.score(model, ids, temperature=0.5, sampling_mask=mask)[0, 5:].tolist()
    assert masked["meta_info"]["output_token_sampling_logprobs"] == expected

    drawn = torch.tensor([output["output_ids"][0] for output in many])
    shares, wanted = drawn.bincount(minlength=VOCABULARY) / 400, table(model, PROMPT, 0.3)
    torch.testing.assert_close(shares, torch.tensor(wanted).exp(), rtol=0, atol=0.1)


@forked
def test_pages_mixed_chunks_and_a_float32_head(tmp_path):
    model = trainers(tmp_path, "gemma2", torch.bfloat16, tie_word_embeddings=False)
    settings = {"page_size": 4, "enable_mixed_chunk": True, "enable_fp32_lm_head": True}
    prompts = [list(range(start, start + 30)) for start in (3, 10, 20)] * 2
    with engine(tmp_path, **settings) as started:
        assert not is_exact(started, model)
        outputs = started.generate(None, params(), prompts, return_logprob=True)
    model.lm_head.float()
    batch = list(map(Drawn.of, prompts, [1.0] * 6, outputs))
    assert any(drawn.cached for drawn in batch)
    assert all(drawn.logprobs == drawn.scored(model) for drawn in batch)


@forked
def test_sglangs_own_updates(tmp_path):
    model = trainers(tmp_path, "qwen3_moe")
    with engine(tmp_path, load_format="dummy") as started:
        with pytest.raises(ValueError, match="dummy weights"):
            is_exact(started, model)
        assert started.update_weights_from_disk(str(tmp_path))[0]
        assert is_exact(started, model)

        first, *rest = train(model).state_dict().items()
        assert send(started, rest, flush_cache=False)[0]
        with pytest.raises(ValueError, match=f"left out {first[0]}"):
            is_exact(started, model)
        assert send(started, [first], flush_cache=False)[0]
        assert is_exact(started, model)  # though the same prompt was cached

        assert "no tensor named other" in send(started, [("other", first[1])])[1]
        assert "direct" in send(started, [first], load_format="direct")[1]
        assert not started.update_weights_from_disk(str(tmp_path / "absent"))[0]
        assert is_exact(started, model)

        update_weights(started, model := with_lora(model, target_modules=["q_proj"]))
        assert send(started, train(model).state_dict().items())[0]
        assert is_exact(started, model)


@forked
def test_require_proof_holds_back_sglangs_own_updates(tmp_path):
    model, options = trainers(tmp_path), {"attnpin": {"require_proof": True}}
    with engine(tmp_path, model_loader_extra_config=json.dumps(options)) as started:
        assert send(started, train(model).state_dict().items())[0]
        with pytest.raises(ValueError, match="no proof"):
            is_exact(started, model)
        other = train(copy.deepcopy(model))
        with pytest.raises(ValueError, match="differ from the engine's"):
            update_weights(started, other, already_loaded=True)
        with pytest.raises(ValueError, match="no proof"):
            is_exact(started, model)
        update_weights(started, model, already_loaded=True)
        assert is_exact(started, model)


@forked
def test_weights_by_sglangs_own_process_group(tmp_path):
    from sglang.srt.utils import init_custom_process_group

    model, port, name = trainers(tmp_path), free_port(), "weight_update_group"
    with engine(tmp_path) as started, ThreadPoolExecutor(1) as trainer:
        joining = trainer.submit(
            init_custom_process_group, "gloo", f"tcp://127.0.0.1:{port}", None, 2, 0, None, name
        )
        assert started.init_weights_update_group("127.0.0.1", port, 1, 2, name, "gloo")[0]
        names, tensors = zip(*train(model).state_dict().items(), strict=True)
        for tensor in tensors:
            trainer.submit(lambda x: joining.result().broadcast(x, 0).wait(), tensor)
        started.begin_weight_update()
        described = [x.dtype for x in tensors], [list(x.shape) for x in tensors]
        assert started.update_weights_from_distributed(list(names), *described)[0]
        started.end_weight_update()
        update_weights(started, model, already_loaded=True)
        assert is_exact(started, model)


@forked
def test_an_update_while_a_request_runs(tmp_path):
    old = trainers(tmp_path, max_position_embeddings=1024)
    new = train(trainers(tmp_path, max_position_embeddings=1024))

    async def interrupted(started, model, **keywords):
        stream = await started.async_generate(
            None, params(max_new_tokens=900), PROMPT, return_logprob=True, stream=True
        )
        await anext(stream)
        with pytest.raises(RuntimeError, match="another thread"):
            update_weights(started, model)
        update = asyncio.create_task(asyncio.to_thread(update_weights, started, model, **keywords))
        outputs = [output async for output in stream]
        return outputs[-1], (await asyncio.gather(update, return_exceptions=True))[0]

    with engine(tmp_path, context_length=1024, max_total_tokens=1024) as started:
        output, error = started.loop.run_until_complete(interrupted(started, new, version=7))
        assert error is None
        drawn, (before, after) = Drawn.of(PROMPT, 1, output), output["meta_info"]["weight_versions"]
        turn = before["end"]
        assert (before["version"], after["version"]) == ("default", "7")
        assert drawn.logprobs == drawn.scored(old)[:turn] + drawn.scored(new)[turn:]

        new.model.norm.register_forward_hook(lambda _, __, out: out * 1.01)
        output, error = started.loop.run_until_complete(interrupted(started, new))
        assert "logits differ" in str(error)
        assert output["meta_info"]["finish_reason"]["type"] == "abort"


@forked
def test_requests_are_refused_by_name(tmp_path):
    model = trainers(tmp_path)
    edits = {"repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {"9": 99}}
    with engine(tmp_path, disable_radix_cache=True) as started:
        for name, value in (edits | {"regex": "a"}).items():
            with pytest.raises(ValueError, match=f"has {name}, which attnpin.score can't apply"):
                started.generate(None, params(**{name: value}), PROMPT, return_logprob=True)
        with pytest.raises(ValueError, match="has input_embeds"):
            raw(started, input_embeds=[[0.0] * 72], sampling_params=params())
        with pytest.raises(ValueError, match="has beam_width"):
            started.generate(None, params(beam_width=2), PROMPT)
        biased = started.generate(None, params(logit_bias={"9": 99}), PROMPT)
        assert biased["output_ids"] == [9] * 5
        assert is_exact(started, model)


@forked
def test_settings_are_refused_by_name(tmp_path):
    trainers(tmp_path)
    unsafe = {
        "quantization": "fp8",
        "kv_cache_dtype": "fp8_e4m3",
        "attention_backend": "triton",
        "speculative_algorithm": "NGRAM",
        "enable_lora": True,
        "enable_deterministic_inference": True,
        "enable_torch_compile": True,
        "enable_hierarchical_cache": True,
        "model_impl": "transformers",
        "pp_size": 2,
        "ep_size": 2,
    }
    with pytest.raises(attnpin.InvarianceError) as caught, engine(tmp_path, **unsafe):
        pass
    assert all(f"  {name}={value!r} " in str(caught.value) for name, value in unsafe.items())
    wrong = json.dumps({"attnpin": {"autocats": True}})
    with (
        pytest.raises(ValueError, match="autocats"),
        engine(tmp_path, model_loader_extra_config=wrong),
    ):
        pass
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"bits": 4}}))
    with pytest.raises(attnpin.InvarianceError, match="quantised"), engine(tmp_path):
        pass
