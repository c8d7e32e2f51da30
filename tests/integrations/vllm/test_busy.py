"""Updates while requests run: each token has the logprob of the weights that mark it."""

import asyncio
import copy
import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.engines import SMALL, engine, is_exact, params, prompts, train, trainers
from support.isolation import isolated
from support.models import pinned
from support.serving import server

import attnpin
from attnpin.integrations.vllm import update_weights


def assert_marks_hold(versions, prompt, tokens, logprobs, spans):
    """`spans` are dicts. Every other version is the control."""
    assert [span["start"] for span in spans] == [0, *(span["end"] for span in spans[:-1])]
    assert spans[-1]["end"] == len(tokens)
    ids, sampled = torch.tensor([[*prompt, *tokens]]), torch.tensor(logprobs)
    for name, model in versions.items():
        same = attnpin.score(model, ids)[0, len(prompt) :] == sampled
        for span in spans:
            assert same[span["start"] : span["end"]].all() == (span["version"] == name)


def assert_output_holds(versions, output):
    """Returns its versions."""
    (drawn,) = output.outputs
    logprobs = [top[x].logprob for x, top in zip(drawn.token_ids, drawn.logprobs, strict=True)]
    spans = list(map(vars, drawn.weight_versions))
    assert_marks_hold(versions, output.prompt_token_ids, drawn.token_ids, logprobs, spans)
    return [span["version"] for span in spans]


def hooked():
    model = pinned()
    model.model.norm.register_forward_hook(lambda module, args, out: out * 1.001)
    return model


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("llama", marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", marks=pytest.mark.exhaustive),
    ],
)
@isolated
def test_running_requests_go_on_under_each_update(tmp_path, family):
    versions = {"default": (model := trainers(tmp_path, family))}
    with engine(tmp_path) as llm:
        llm.enqueue(prompts(7, 5, 40), params(max_tokens=12), use_tqdm=False)
        for name, version in [("7", 7), ("update-2", None)]:
            for _ in range(2):
                llm.llm_engine.step()
            versions[name] = model = train(copy.deepcopy(model))
            update_weights(llm, model, version=version)
        outputs = llm.wait_for_completion(use_tqdm=False)
    seen = [assert_output_holds(versions, output) for output in outputs]
    assert seen == [list(versions), list(versions), ["update-2"]]  # the last was in its prompt


@pytest.mark.slow
@isolated
def test_a_failure_ends_running_requests_only_if_it_touched_the_weights(tmp_path):
    model = trainers(tmp_path)
    with engine(tmp_path) as llm:
        llm.enqueue(prompts(7), params(), use_tqdm=False)
        llm.llm_engine.step()
        with pytest.raises(ValueError, match="isn't the trainer's model"):
            update_weights(llm, pinned(rms_norm_eps=0.1), version="refused")
        with pytest.raises(TypeError, match=r"version is 0\.5"):
            update_weights(llm, model, version=0.5)
        (output,) = llm.wait_for_completion(use_tqdm=False)
        assert assert_output_holds({"default": model}, output) == ["default"]

        llm.enqueue(prompts(7), params(), use_tqdm=False)
        llm.llm_engine.step()
        with pytest.raises(ValueError, match="logits differ"):
            update_weights(llm, hooked())
        assert not llm.llm_engine.has_unfinished_requests()
        update_weights(llm, model)
        assert is_exact(llm, model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [1, 2])
@isolated
def test_an_async_engine(tmp_path, ranks):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    first = trainers(tmp_path, max_position_embeddings=512)
    versions = {"0": first, "1": train(copy.deepcopy(first))}

    async def sample(llm, name, begun):
        async for output in llm.generate(prompts(5)[0], params(max_tokens=380), name):
            begun.set()
            last = output
        return last

    async def run(llm):
        with pytest.raises(ValueError, match="dummy weights"):
            await sample(llm, "early", asyncio.Event())
        with pytest.raises(RuntimeError, match="from another thread"):
            update_weights(llm, first)
        await asyncio.to_thread(update_weights, llm, first, version=0)

        running = asyncio.create_task(sample(llm, "running", begun := asyncio.Event()))
        await begun.wait()
        await llm.pause_generation(mode="keep", clear_cache=False)  # as a trainer may, by itself
        await asyncio.to_thread(update_weights, llm, versions["1"], version=1)
        assert await llm.is_paused()
        await llm.resume_generation()
        assert assert_output_holds(versions, await running) == ["0", "1"]

    async def main():
        changes = {"max_model_len": 400, "load_format": "dummy", "tensor_parallel_size": ranks}
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(str(tmp_path), **SMALL | changes))
        try:
            await run(llm)
        finally:
            llm.shutdown()

    asyncio.run(main())


def post(url, **body):
    body |= {"max_tokens": 24, "ignore_eos": True, "return_token_ids": True, "temperature": 1}
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)


@pytest.mark.exhaustive
def test_a_server_under_load_marks_its_responses(tmp_path):
    versions, done = {"default": (model := trainers(tmp_path))}, []

    def keep_asking(url):
        """No request may fail, whenever it comes."""
        choices = []
        while not done:
            choices += post(f"{url}/v1/completions", prompt=[5, 6, 7], n=2, logprobs=0)["choices"]
        return choices

    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    options = (
        f"--max-model-len 64 --kv-cache-memory-bytes 2097152 --chat-template {tmp_path}/chat.jinja"
    )
    with server(tmp_path, options) as url, ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(keep_asking, url) for _ in range(3)]
        try:
            for step in range(4):
                time.sleep(0.5)
                versions[str(step)] = model = train(copy.deepcopy(model))
                update_weights(url, model, version=step)
        finally:
            done.append(True)
        choices = [choice for asker in askers for choice in asker.result()]
        chat = post(f"{url}/v1/chat/completions", messages=[{"role": "user", "content": "w5 w6"}])
        with pytest.raises(ValueError, match="logits differ"):
            update_weights(url, hooked())
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post(f"{url}/v1/completions", prompt=[5])
        update_weights(url, model)
        assert post(f"{url}/v1/completions", prompt=[5])["choices"][0]["finish_reason"] == "length"
    assert chat["choices"][0]["weight_versions"] == [{"version": "3", "start": 0, "end": 24}]
    assert any(len(choice["weight_versions"]) > 1 for choice in choices)
    for choice in choices:
        logprobs, spans = choice["logprobs"]["token_logprobs"], choice["weight_versions"]
        assert_marks_hold(versions, [5, 6, 7], choice["token_ids"], logprobs, spans)
