import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.models import INVARIANT, VOCABULARY, pinned, threads, tiny, with_lora
from typer.testing import CliRunner

import attnpin
from attnpin.cli.main import app
from attnpin.distributed.pins import policy_of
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


def by_formula():
    model = tiny("gpt2", activation_function="relu")
    for parameter in model.parameters():
        counts = torch.arange(parameter.numel()).view_as(parameter)
        parameter.data.copy_((counts * 7919 % 251 - 125) / 512)
    return model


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


@pytest.mark.parametrize("stored", ["version-1-gpt2.lock", "version-2-gpt2.lock"])
def test_a_file_that_an_earlier_release_wrote_still_checks(stored, tmp_path):
    """The model needs no random generator and none of torch's approximations."""
    path = tmp_path / stored
    path.write_bytes((Path(__file__).parent / stored).read_bytes())
    edit(path, torch_version=torch.__version__, transformers_version=transformers.__version__)
    assert policy_of(attnpin.pin(by_formula(), lock=path)).invariant
    other = by_formula()
    other.transformer.ln_f.bias.data[0] += 1
    with pytest.raises(attnpin.InvarianceError, match="probe_sha256"):
        attnpin.pin(other, lock=path)


@pytest.mark.parametrize(
    ("family", "changes", "line"),
    [
        ("mistral", {"sliding_window": 101}, "settings.sliding_window: 100 in the lock, 101 here"),
        ("mistral", {"sliding_window": None}, "settings.sliding_window: 100 in the lock, absent"),
        ("gemma3_text", {"final_logit_softcapping": 1e30}, "final_logit_softcapping: absent in"),
        ("llama", {"rope_theta": 10001.0}, "rope_parameters.rope_theta: 10000 in the lock, 10001"),
    ],
)
def test_a_setting_is_named_even_if_the_fingerprint_misses_it(tmp_path, family, changes, line):
    attnpin.write_lock(pinned(family, sliding_window=100), tmp_path / "run.lock")
    with pytest.raises(attnpin.InvarianceError, match=line):
        attnpin.pin(tiny(family, **{"sliding_window": 100, **changes}), lock=tmp_path / "run.lock")


def test_a_buffer_is_named_even_if_the_fingerprint_misses_it(tmp_path):
    attnpin.write_lock(pinned(dtype=torch.bfloat16), tmp_path / "run.lock")
    model = tiny(dtype=torch.bfloat16)
    rotary = model.model.rotary_emb.float()
    attnpin.pin(model, lock=tmp_path / "run.lock")
    rotary.inv_freq[-1] = rotary.inv_freq[-1].nextafter(torch.tensor(1.0))
    with pytest.raises(attnpin.InvarianceError, match=r"model\.rotary_emb\.inv_freq:") as error:
        attnpin.pin(model, lock=tmp_path / "run.lock")
    assert "probe_sha256" not in str(error.value)


@pytest.mark.exhaustive
def test_frequencies_that_another_instruction_set_rounds_differently(tmp_path):
    rotary = {"rope_type": "default", "rope_theta": 150000.0}
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        pytest.skip("seen between AVX2 and plain code")
    tiny(head_dim=64, rope_parameters=rotary).save_pretrained(tmp_path)
    run(tmp_path, "-o", tmp_path / "run.lock", "--dtype", "bf16", "--device", "cpu")
    checked = subprocess.run(
        [sys.executable, "-m", "attnpin", "lock", "--check", tmp_path / "run.lock"],
        env=os.environ | {"ATEN_CPU_CAPABILITY": "default"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert checked.returncode == 1
    assert "buffers.model.rotary_emb.inv_freq:" in checked.stdout


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
def test_what_only_a_trainer_changes_does_not_count(tmp_path, family):
    trainer = tiny(family, attention_dropout=0.1, use_cache=False, output_router_logits=True)
    trainer.config.update({"eos_token_id": 5, "pad_token_id": 5, "router_aux_loss_coef": 0.5})
    trainer.config.name_or_path = "runs/7"
    trainer.activation_checkpointing_enable()
    trainer = with_lora(trainer, init_lora_weights=True, target_modules=["q_proj", "embed_tokens"])
    attnpin.write_lock(attnpin.pin(trainer, INVARIANT).train(), tmp_path / "run.lock")
    tiny(family).save_pretrained(tmp_path)
    sampler = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert policy_of(attnpin.pin(sampler, lock=tmp_path / "run.lock")).invariant


def test_settings_survive_the_file(tmp_path):
    odd = {
        "limits": (0.0, float("inf")),
        "names": {f"w{n}": n for n in range(300)},
        "é": {1: 2.5},
    }
    attnpin.write_lock(pinned(**odd), tmp_path / "run.lock")
    json.loads((tmp_path / "run.lock").read_text(), parse_constant=pytest.fail)
    assert policy_of(attnpin.pin(tiny(**odd), lock=tmp_path / "run.lock")).invariant
    odd["names"]["w7"] = 8
    with pytest.raises(attnpin.InvarianceError, match=r"settings\.names: sha256"):
        attnpin.pin(tiny(**odd), lock=tmp_path / "run.lock")


def test_a_float32_head_is_named(tmp_path):
    model = pinned(dtype=torch.bfloat16)
    model.lm_head.float()
    attnpin.write_lock(model, tmp_path / "run.lock")
    with pytest.raises(attnpin.InvarianceError, match="float32_head: true in the lock, absent"):
        attnpin.pin(tiny(dtype=torch.bfloat16), lock=tmp_path / "run.lock")


def test_a_module_of_ones_own_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Attention, which holds no transformers model"):
        attnpin.write_lock(attnpin.Attention("native"), tmp_path / "run.lock")


def test_the_fingerprint_is_the_documented_one(path):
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
        ("transformers_version", "5.0.0"),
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
        ('"format_version": 1', '"format_version": 4', "version 4, which is newer.*Upgrade"),
        ('"format_version": 1', '"format_version": 2', 'no "settings" field'),
        ('"format_version": 1', '"format_version": 2, "settings": {"a": {}}', '"settings" as'),
        (
            '"format_version": 1',
            '"format_version": 2, "settings": {}, "buffers": {"a": 1}',
            '"buffers" as',
        ),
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


def test_the_command_checks_a_version_1_file_and_says_what_it_lacks(saved, path):
    edit(path, format_version=1, settings="a note", buffers=None)
    checked = run("--check", path, saved)
    assert checked.exit_code == 0
    assert "Write it again to cover settings and buffers" in checked.stdout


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
