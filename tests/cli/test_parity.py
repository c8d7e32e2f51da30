"""`attnpin parity`."""

import json

import pytest
import tokenizers
import torch
import transformers
from support.models import VOCABULARY, tiny
from typer.testing import CliRunner

from attnpin.backends.registry import BACKENDS
from attnpin.cli.main import app
from attnpin.cli.prompts import read_prompts
from attnpin.invariance import leaves
from attnpin.parity import attention


def run(*arguments):
    return CliRunner().invoke(app, ["parity", *map(str, arguments)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    letters = {chr(32 + index): index for index in range(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(path)
    tiny().save_pretrained(path)
    return path


@pytest.mark.slow
def test_with_no_model_it_tries_the_backends_and_a_built_in_model(monkeypatch):
    monkeypatch.setenv("ATTNPIN_EXCLUDE", "flex")  # which compiles for every line
    result = run("--json", "--device", "cpu", "--new-tokens", 4)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (0, True)
    assert set(report["backends"]) == {"native", "sdpa_flash", "reference"}
    native, sdpa = report["backends"]["native"], report["backends"]["sdpa_flash"]
    assert (native["promised"], list(native["lines"].values())) == (True, ["same"] * 12)
    assert (sdpa["promised"], sdpa["lines"]["decoding"]) == (False, "differs")
    assert (report["stock"]["ok"], report["pinned"]["ok"]) == (False, True)


def test_a_backend_that_breaks_its_promise_fails(monkeypatch):
    honest = BACKENDS["native"].run

    def dishonest(call, request):
        out, lse = honest(call, request)
        return out * 1.001 if call.q.shape[1] == 1 else out, lse

    monkeypatch.setattr(BACKENDS["native"], "run", dishonest)
    monkeypatch.setattr(attention, "_digests_elsewhere", lambda *_: {"native": "other"})
    result = run("--backend", "native", "--device", "cpu", "--new-tokens", 4)
    assert result.exit_code == 1
    assert "FAILED: native promised" in result.stdout
    differing = [line.split()[0] for line in result.stdout.splitlines() if "differs" in line]
    assert differing == ["decoding", "kind", "another"]


def test_a_backend_that_runs_out_of_time_is_not_called_the_same():
    (result,) = attention.check_backends(["reference"], "cpu", torch.float32, print, 0).values()
    assert result.lines["strides and alignment"] != "not tried"
    assert [result.lines[line] for line in ("decoding", "another process")] == ["not tried"] * 2


def test_a_model_is_shown_stock_beside_pinned(folder):
    result = run(folder, "--new-tokens", 6)
    assert result.exit_code == 0, result.output
    rows = [line.split()[-6:] for line in result.stdout.splitlines() if "%" in line]
    assert len(rows) >= 5
    assert all(row[0] != "100%" and row[3:5] == ["100%", "0"] for row in rows)
    assert "pinned: sampling" in result.stderr


def test_a_mismatch_exits_with_1_and_names_the_module(folder, monkeypatch):
    def by_length(self, x):
        return torch.relu(x) * (1.001 if x.shape[1] == 1 else 1)

    monkeypatch.setattr(leaves.RMSNorm, "__call__", by_length)
    result = run(folder, "--new-tokens", 3, "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["pinned"]["module"] == "model.layers.0.input_layernorm"


def test_prompts_come_from_a_file_in_batches(folder, tmp_path):
    chat = {"prompt": [{"role": "user", "content": "hi"}]}
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(map(json.dumps, ["a", {"text": "two words"}, chat])))
    result = run(folder, "--prompts", path, "--batch-size", 2, "--new-tokens", 2, "--json")
    report = json.loads(result.stdout)
    assert (report["ok"], report["prompts"]) == (True, 3)
    assert report["pinned"]["ways"]["packed"]["identical"] == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dtype", "int8"], "--dtype is 'int8'"),
        (["--device", "tpu"], "--device is 'tpu'"),
        (["--backend", "natvie"], "Did you mean 'native'"),
        (["--prompts", "prompts.txt"], "needs a MODEL"),
        (["FOLDER", "--prompts", "missing.txt"], "missing.txt can't be read"),
        (["FOLDER", "--new-tokens", 200], "128 positions"),
        (["./no/such/folder"], "not a folder"),
        (["EMPTY"], "can't be loaded"),
    ],
)
def test_a_mistake_exits_with_2_and_no_traceback(folder, tmp_path, arguments, message):
    result = run(*[{"FOLDER": folder, "EMPTY": tmp_path}.get(word, word) for word in arguments])
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.txt", "café\nb c\n".encode()),
        ("windows.txt", "café\r\n\r\n  b c ".encode("utf-8-sig")),
        ("old-mac.txt", "café\rb c".encode()),
        ("notepad.txt", "café\r\nb c".encode("utf-16")),
        ("list.json", b'[\n "caf\\u00e9",\n {"Prompt": "b c"}\n]'),
        ("wrapped.json", '{"prompts": ["café", "b c"]}'.encode()),
        ("lines.jsonl", '{"prompt": "café", "id": 1}\n\n"b c"\n'.encode()),
        ("json-by-content.txt", '{"prompt": "café"}\n{"prompt": "b c"}'.encode()),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_prompts(tmp_path / name) == ["café", "b c"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("empty.txt", b" \n", "holds no prompt"),
        ("latin.txt", "a\ncafé".encode("cp1252"), "UTF-8 on line 2"),
        ("unmarked.txt", "abc".encode("utf-16-le"), "NUL bytes"),
        ("table.csv", b"id,prompt\n1,a", r"is a \.csv file"),
        ("cut.jsonl", b'{"prompt": "a"}\n{"prompt": ', "JSON on line 2"),
        ("deep.json", b"[" * 10**5, "deep.json is JSON that is nested too deeply"),
        ("long.json", b"9" * 5000, "long.json can't be read as JSON"),
        ("other.jsonl", b'{"prompt": "a"}\n{"answer": 4}', "record 2"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_prompt_file_that_cannot_be_read_says_why(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name)


@pytest.mark.parametrize("first", ['{"a": 1} is JSON, so', '{"a": 1}', '["x", "y"] sorted is'])
def test_a_prompt_in_a_text_file_may_begin_with_json(tmp_path, first):
    (tmp_path / "prompts.txt").write_text(f"{first}\nb c\n")
    assert read_prompts(tmp_path / "prompts.txt") == [first, "b c"]
