import json
import math

import pytest
import torch
from support.engines import loaded, saved
from support.models import INVARIANT, padded, sequences
from typer.testing import CliRunner

import attnpin
from attnpin.cli.main import app
from attnpin.parity import compare
from attnpin.parity.compare_file import Limits, open_dump, read_samples

GOOD = {"prompt_ids": [1, 2], "completion_ids": [3], "logprobs": [-0.5]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    saved(folder)
    return folder


@pytest.fixture(scope="module")
def records(folder):
    """Three samples at temperature 0.7, and three more that were truncated, at their own."""
    model, found = attnpin.pin(loaded(folder), INVARIANT), []
    for changes in ({"temperature": 0.7}, {"temperature": 1.2, "top_k": 4}):
        batch = padded(sequences(5, 2, 3), "left")
        drawn = attnpin.rollout(
            model, **batch, max_new_tokens=4, seeds=[1, 2, 3], return_sampling_mask=True, **changes
        )
        for row, new in enumerate(drawn.completion_mask):
            record = {
                "prompt_token_ids": drawn.input_ids[row, drawn.attention_mask[row].bool() & ~new],
                "token_ids": drawn.input_ids[row, new],
                "logprobs": drawn.logprobs[row, new],
            }
            if "top_k" in changes:
                record |= {"sampling_mask": drawn.sampling_mask[row, new]}
            found.append({key: x.tolist() for key, x in record.items()})
            found[-1] |= {"temperature": 1.2} if "top_k" in changes else {}
    return found


def run(folder, file, records, *options):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    arguments = ["compare", str(folder), str(file), "--temperature", "0.7", *map(str, options)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.slow
def test_an_exact_sampler_has_no_mismatch_with_the_pinned_model_alone(folder, records, tmp_path):
    report = json.loads(run(folder, tmp_path / "dump.jsonl", records, "--json").stdout)
    assert (report["sequences"], report["tokens"], report["identical"]) == (6, 24, 24)
    assert report["token_ratio"] == report["sequence_ratio"] == [1, 1]
    assert report["kl"] == report["mean_gap"] == report["largest_gap"] == 0
    stock = json.loads(run(folder, tmp_path / "dump.jsonl", records, "--json", "--stock").stdout)
    assert stock["identical"] < 24
    assert 0 < stock["largest_gap"] < 1e-4


@pytest.mark.slow
def test_the_figures_for_known_gaps(folder, records, tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "_BATCH_SLOTS", 20)
    records = json.loads(json.dumps(records))
    records[1]["logprobs"][0] -= 0.25
    records[1]["logprobs"][2] -= 0.25
    records[2]["logprobs"][3] += 0.5
    report = json.loads(run(folder, tmp_path / "dump.jsonl", records, "--json").stdout)
    kl = sum(math.exp(log) - 1 - log for log in (0.25, 0.25, -0.5)) / 24
    expected = {
        "identical": 21,
        "largest_gap": 0.5,
        "largest_gap_line": 3,
        "mean_gap": 1 / 24,
        "kl": kl,
        "token_ratio": [math.exp(-0.5), math.exp(0.25)],
        "sequence_ratio": [math.exp(-0.5), math.exp(0.5)],
    }
    for name, value in expected.items():
        assert report[name] == pytest.approx(value, rel=1e-5), name
    result = run(folder, tmp_path / "dump.jsonl", records, "--plot", tmp_path / "gaps.svg")
    assert "87.5%" in result.stdout
    assert "87.5% of 24 logprobs" in (tmp_path / "gaps.svg").read_text()


@pytest.mark.slow
def test_bad_input_exits_with_2(folder, tmp_path):
    for records, message in [([], "holds no sampled token"), ([GOOD, {}], "line 2: it has no")]:
        result = run(folder, tmp_path / "dump.jsonl", records)
        assert (result.exit_code, result.stdout) == (2, "")
        assert message in result.stderr


def read(path):
    with open_dump(path) as file:
        return list(read_samples(file, Limits(vocabulary=10, positions=8), 1.0))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt_ids": [1', "not JSON"),
        ('{"a": ' + "[" * 10**5, "nested too deeply"),
        ([[1, 2]], "not an object"),
        (GOOD | {"prompt_ids": []}, "prompt is empty"),
        (GOOD | {"prompt_ids": "Hi"}, 'prompt_ids is "Hi"'),
        (GOOD | {"prompt_ids": [1] * 8}, "9 tokens; the model takes 8"),
        (GOOD | {"completion_ids": [10]}, "holds 10, but token ids are integers from 0 to 9"),
        (GOOD | {"completion_ids": [True]}, "holds true"),
        (GOOD | {"token_ids": [4]}, "completion_ids and token_ids, which differ"),
        (GOOD | {"logprobs": [-1, -2]}, "2 entries for 1 sampled"),
        (GOOD | {"logprobs": [0.6]}, r"0\.6, which is not a logprob"),
        (GOOD | {"logprobs": [None]}, "null, which is not a logprob"),
        (GOOD | {"logprobs": [math.nan]}, "NaN, which is not a logprob"),
        (GOOD | {"temperature": -1}, "temperature is -1"),
        (GOOD | {"sampling_mask": [3]}, "a list of ids for each"),
        (GOOD | {"sampling_mask": [[4, 5]]}, "token 3 is not in its own"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_malformed_record_is_named_by_line(tmp_path, line, message):
    text = line if isinstance(line, str) else json.dumps(line)
    (tmp_path / "dump").write_text(f"{json.dumps(GOOD)}\n\n{text}\n")
    with pytest.raises(ValueError, match=f"dump, line 3: .*{message}"):
        read(tmp_path / "dump")


def test_a_file_as_windows_saves_it(tmp_path):
    line = json.dumps(GOOD | {"completion_ids": [3.0], "temperature": None, "text": "?"}).encode()
    (tmp_path / "dump").write_bytes(b"\xef\xbb\xbf" + line.replace(b"?", b"\xe9") + b"\r\n" + line)
    assert [sample[:4] for sample in read(tmp_path / "dump")] == [([1, 2], [3], [-0.5], 1.0)] * 2


def test_samples_are_rescored_as_they_are_read(monkeypatch):
    taken, held = [], []

    def samples():
        while len(taken) < 100:
            taken.append(None)
            yield compare.Sample([1] * 1000, [2], [-1.0])

    def rescore(model, batch):
        held.append(len(taken) - 4 * len(held))
        return torch.full((len(batch), 1), -1.0)

    monkeypatch.setattr(compare, "_rescore", rescore)
    assert compare.measure(None, samples()).identical == 100
    assert max(held) == 5
