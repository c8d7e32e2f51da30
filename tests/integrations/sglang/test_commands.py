"""SGLang as users start it, with real weights."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
from support.engines import train, trainers
from support.meshes import free_port
from support.models import SMOLLM2
from support.sglang_engines import VARIABLES, Drawn, engine, forked, needs_sglang, params

import attnpin
from attnpin.integrations.sglang import update_weights

pytestmark = needs_sglang
GUIDE = Path(__file__).parents[3] / "docs" / "sglang.md"
KEY = "SGLANG_ADMIN_API_KEY"
OWN = ("ATTNPIN_SGLANG", "SGLANG_USE_CPU_ENGINE", "SGLANG_EXTERNAL_MODEL_PACKAGE")


def run(*arguments):
    variables = {name: x for name, x in (os.environ | VARIABLES).items() if name not in OWN}
    return subprocess.check_output([sys.executable, *arguments], env=variables, text=True)


@contextlib.contextmanager
def server(folder):
    port, deadline = free_port(), time.monotonic() + 900
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(folder)]
    command += f"--host 127.0.0.1 --port {port} --max-total-tokens 256".split()
    with subprocess.Popen(command, env=os.environ | VARIABLES) as process:
        try:
            while True:
                assert process.poll() is None
                assert time.monotonic() < deadline
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/ready")
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def post(url, **body):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ[KEY]}"}
    return json.load(
        urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))
    )


def test_the_server_is_exact_takes_updates_and_refuses_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY, key := secrets.token_hex())
    model, prompt = trainers(tmp_path), [5, 6, 7]
    asked = {"input_ids": prompt, "return_logprob": True, "logprob_start_len": 0}
    completion = {"model": "default", "prompt": prompt, "logprobs": 1, "max_tokens": 1}
    with server(tmp_path) as url:
        for version in (1, 2):
            update_weights(url, train(model), version=version)
            output = post(f"{url}/generate", sampling_params=params(temperature=0.7), **asked)
            drawn = Drawn.of(prompt, 0.7, output)
            assert drawn.logprobs == drawn.scored(model)
            assert output["meta_info"]["weight_version"] == str(version)

        (choice,) = post(f"{url}/v1/completions", temperature=0, **completion)["choices"]
        logits = model(torch.tensor([prompt])).logits[:, -1]
        expected = attnpin.logprobs(logits, logits.argmax(-1)).tolist()
        assert choice["logprobs"]["token_logprobs"] == expected

        for route, body in [
            ("generate", {"sampling_params": {"presence_penalty": 1}, **asked}),
            ("v1/completions", {"presence_penalty": 1, **completion}),
        ]:
            with pytest.raises(urllib.error.HTTPError) as caught:
                post(f"{url}/{route}", **body)
            assert caught.value.code == 400
            assert "has presence_penalty" in caught.value.read().decode()
        with pytest.raises(ValueError, match=r"intermediate_size|in the update"):
            update_weights(url, trainers(tmp_path / "other", intermediate_size=56))

        monkeypatch.delenv(KEY)
        with pytest.raises(ConnectionError, match=KEY):
            update_weights(url, model)
        monkeypatch.setenv(KEY, key)

        post(f"{url}/pause_generation", mode="in_place")
        update_weights(url, model)
        with pytest.raises(urllib.error.HTTPError, match="503"):  # it stays paused
            urllib.request.urlopen(f"{url}/ready")


@pytest.mark.hub
def test_parity_samples_smollm2_in_sglang():
    options = ["--sampler", "sglang", "--dtype", "bfloat16", "--new-tokens", "8", "--json"]
    report = json.loads(run("-m", "attnpin", "parity", SMOLLM2, *options))
    assert report["pinned"]["identical"] == report["pinned"]["tokens"] > 0
    assert report["stock"]["identical"] < report["stock"]["tokens"]


@pytest.mark.hub
def test_the_guides_example(tmp_path):
    (source,) = re.findall(r"^```python\n(.*?)^```$", GUIDE.read_text(), re.MULTILINE | re.DOTALL)
    assert "assert " in source
    (tmp_path / "example.py").write_text(source)
    run(tmp_path / "example.py")


@forked
def test_the_benchmarks_samplers_draw_as_many_tokens(tmp_path):
    from attnpin.bench.engine import samplers

    model = trainers(tmp_path)
    with engine(tmp_path) as started:
        runs = samplers(started, model, 2, "sglang")
        assert {name: run() for name, run in runs.items()} == {"SGLang": 64, "rollout": 64}
