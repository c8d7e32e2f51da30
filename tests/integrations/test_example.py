import contextlib
import io
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import transformers
from accelerate.state import AcceleratorState
from support.isolation import isolated
from support.models import tiny
from support.training import tokenizer

import attnpin

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo_lora.py"


def save_chat_model(folder):
    """Its words hold the examples' answers, or every reward would be 0."""
    capitals = re.findall(r"\b[A-Z]\w+:([A-Z]\w+)", EXAMPLE.read_text())
    words = tokenizer(spell=lambda n: f"{capitals[n % len(capitals)]}{n}" if n > 3 else f"w{n}")
    words.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    words.save_pretrained(folder)
    tiny().save_pretrained(folder)


@pytest.mark.slow
@isolated
def test_the_vllm_example_is_on_policy_after_the_weights_move(tmp_path):
    save_chat_model(tmp_path)
    options = ["--model", tmp_path, "--steps", 3, "--output", tmp_path / "adapter"]
    with (
        mock.patch.object(sys, "argv", list(map(str, ["example", *options]))),
        mock.patch.object(sys, "path", [str(EXAMPLE.parent), *sys.path]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(EXAMPLE.with_name("grpo_vllm.py")), run_name="__main__")
    AcceleratorState._reset_state(reset_partial_state=True)
    assert re.findall("ratio .*", printed.getvalue()) == ["ratio 1.0 to 1.0"] * 3
    trained = peft.load_peft_weights(str(tmp_path / "adapter"))
    assert all(x.any() for name, x in trained.items() if "lora_B" in name)


@pytest.mark.slow
def test_the_grpo_example_is_on_policy_and_repeats(tmp_path, monkeypatch, capsys):
    save_chat_model(tmp_path)
    monkeypatch.setenv("CI", "1")  # TRL's telemetry was set up before the example could stop it
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")

    def run(steps):
        options = ["--model", tmp_path, "--steps", steps, "--output", tmp_path / "adapter"]
        monkeypatch.setattr(sys, "argv", list(map(str, [EXAMPLE, *options])))
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        AcceleratorState._reset_state(reset_partial_state=True)
        printed = capsys.readouterr().out
        assert re.findall("ratio .*", printed) == ["ratio 1.0 to 1.0"] * steps
        return re.search("weights .*", printed)[0]

    assert run(1) != run(2) == run(2)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    sampler = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    attnpin.pin(sampler, lock=tmp_path / "adapter" / "run.lock")
