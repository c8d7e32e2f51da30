import hashlib
import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from support.models import INVARIANT, VOCABULARY, pinned, threads, tiny, with_lora
from typer.testing import CliRunner

import attnpin
from attnpin.cli.main import app
from attnpin.hf.state import policy_of
from attnpin.parity import lock_file

VERSION_1 = Path(__file__).parent / "version-1.lock"


@pytest.fixture
def path(tmp_path):
    attnpin.write_lock(pinned(), tmp_path / "run.lock")
    return tmp_path / "run.lock"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny().save_pretrained(folder)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def run(*arguments):
    return CliRunner().invoke(app, ["lock", *map(str, arguments)])


def test_a_version_1_file_is_read_and_written_back_byte_for_byte(tmp_path):
    """Never change the stored file: people have ones like it."""
    lock = lock_file.read(VERSION_1)
    assert lock.model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert lock.policy == attnpin.Policy("auto", deterministic=True, invariant=True)
    assert lock[2:7] == ("native", "numerics 1", "bfloat16", "cpu", 1)
    lock_file.write(lock, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == VERSION_1.read_bytes()


def test_the_probe_is_the_documented_one(path):
    tokens = torch.tensor([[n * 7919 % VOCABULARY for n in range(1, 65)]])
    logits = pinned()(tokens).logits.detach().numpy().astype("<f4")
    assert lock_file.read(path).probe_sha256 == hashlib.sha256(logits.tobytes()).hexdigest()


def test_a_lock_carries_the_pin_to_a_reloaded_model(tmp_path, saved, monkeypatch):
    policy = attnpin.Policy(["native", "triton"], exclude="flex", invariant=True)
    model, state = attnpin.pin(tiny(), policy).train(), torch.get_rng_state()
    with torch.autocast("cpu"):
        attnpin.write_lock(model, str(tmp_path / "run.lock"))
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)
    monkeypatch.setenv("ATTNPIN_BACKEND", "reference")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(saved)
    with threads(5):
        assert policy_of(attnpin.pin(reloaded, lock=tmp_path / "run.lock")) == policy_of(model)


@pytest.mark.parametrize("make", [lambda: tiny("roberta"), lambda: with_lora(tiny("gpt2"))])
def test_other_models(tmp_path, make):
    attnpin.write_lock(attnpin.pin(make(), INVARIANT), tmp_path / "run.lock")
    assert policy_of(attnpin.pin(make(), lock=tmp_path / "run.lock")).invariant


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("backend", "flash3"),
        ("backend_version", "3.0.0"),
        ("dtype", "float16"),
        ("device", "cuda NVIDIA H100"),
        ("numerics_version", 999),
        ("torch_version", "2.11.0"),
        ("transformers_version", "5.17.0"),
        ("probe_sha256", "0" * 64),
    ],
)
def test_each_field_that_differs_is_named_and_the_pin_is_undone(path, field, value):
    here, model = json.loads(path.read_text())[field], tiny()
    edit(path, **{field: value})
    with pytest.raises(attnpin.InvarianceError) as error:
        attnpin.pin(model, lock=path)
    listed = [line for line in str(error.value).splitlines() if line.startswith("  ")]
    assert listed == [f"  {field}: {value} in the lock, {here} here"]
    assert policy_of(model) is None


def test_another_policy_and_other_weights(path):
    with pytest.raises(
        attnpin.InvarianceError, match=r"policy\.invariant: true in the lock, false"
    ):
        attnpin.pin(tiny(), "reference", lock=path)
    model = pinned()
    weight = model.model.norm.weight.data
    weight.copy_(weight.nextafter(2 * weight))
    with pytest.raises(attnpin.InvarianceError, match="the weights, adapters or config differ"):
        attnpin.pin(model, lock=path)
    assert policy_of(model).invariant


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_other_systems_save_them(tmp_path, encoding):
    text = VERSION_1.read_text().replace("{", '{"note": "für Zoë",', 1).replace("\n", "\r\n")
    text = text.replace('version": 1,', 'version": 1.0,')
    (tmp_path / "copy").write_bytes(text.encode(encoding))
    assert lock_file.read(tmp_path / "copy") == lock_file.read(VERSION_1)


def test_every_truncation_is_called_that(tmp_path):
    data = VERSION_1.read_bytes().rstrip()
    for length in range(len(data)):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(ValueError, match="cut is truncated" if length else "cut is empty"):
            lock_file.read(tmp_path / "cut")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format_version": 1', '"format_version": 2', "version 2, which is newer.*Upgrade"),
        ('"format_version": 1', '"format_version": true', '"format_version" as true'),
        ("attnpin lock", "poetry", "not one of attnpin's"),
        ('"dtype"', '"dtpe"', 'no "dtype" field'),
        ('"invariant": true', '"invariant": "no"', '"policy.invariant" as "no"'),
        ('"auto"', '"flash9"', "policy.*flash9"),
        ('"device": "cpu"', '"device": "cpu", "device": "cuda"', '"device" two values'),
        ('"device": "cpu",', '"device": "cpu"', r"is not valid JSON \(line 17"),
        ("cpu", "\udcff", "not UTF-8"),
        ("{", "[" * 10**5, "nested too deeply"),
        ("{", " " * 2**20, "too large"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_damaged_file_is_refused_before_the_model_is_touched(tmp_path, old, new, words):
    text, model = VERSION_1.read_text().replace(old, new, 1), tiny()
    (tmp_path / "bad").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(ValueError, match=words):
        attnpin.pin(model, lock=tmp_path / "bad")
    assert policy_of(model) is None


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    before, broken = path.read_bytes(), pinned()
    broken.model.norm.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaNs"):
        attnpin.write_lock(broken, path)
    with pytest.raises(ValueError, match="not pinned"):
        attnpin.write_lock(tiny(), path)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="can't be written: No space left"):
        attnpin.write_lock(pinned("gpt2"), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_link_is_written_through(path):
    link = path.with_name("link")
    link.symlink_to(path)
    attnpin.write_lock(pinned(dtype=torch.bfloat16), link)
    assert link.is_symlink()
    assert lock_file.read(path).dtype == "bfloat16"


def test_the_command_writes_and_checks(saved, tmp_path, monkeypatch):
    path = tmp_path / "run.lock"
    monkeypatch.chdir(saved.parent)
    written = run(saved.name, "-o", path, "--dtype", "bf16", "--device", "cpu", "--json")
    assert json.loads(written.stdout) == json.loads(path.read_text())
    assert run(saved, "--dtype", "bf16", "--device", "cpu").stdout == path.read_text()
    monkeypatch.chdir(tmp_path)
    assert json.loads(run("--check", path, "--json").stdout) == {"ok": True, "differences": []}
    failed = run("--check", path, "--dtype", "float32")
    assert failed.exit_code == 1
    assert "dtype: bfloat16 in the lock, float32 here" in failed.stdout
    failed = run("--check", path, "--backend", "flash3", "--json")
    assert failed.exit_code == 1
    assert [one["field"] for one in json.loads(failed.stdout)["differences"]] == ["backend"]


def test_the_command_checks_a_lock_from_python_against_a_saved_copy(saved, path):
    assert "Give its saved folder as MODEL" in run("--check", path).stderr
    checked = run("--check", path, saved)
    assert checked.exit_code == 0
    assert "OK" in checked.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "MODEL is missing"),
        (["--check", "absent.lock"], "absent.lock can't be read"),
        (["--check", "a", "-o", "b"], "can't go together"),
        (["./model", "-o", "no/such/run.lock"], "there is no folder"),
        (["./model", "-o", "."], "not a file"),
        (["./model", "--dtype", "int4"], "--dtype is 'int4'"),
        (["./model"], "not a folder"),
    ],
)
def test_mistakes_on_the_command_line(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    result = run(*arguments)
    assert result.exit_code == 2
    assert words in result.stderr
