"""Read what an engine sampled, from JSON Lines, a record at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

_LONGEST_LINE = 2**28  # characters
# What vLLM, TRL, SGLang and verl call them.
_KEYS = {
    "prompt": ("prompt_ids", "prompt_token_ids", "input_ids"),
    "tokens": ("completion_ids", "token_ids", "output_ids", "response_ids"),
    "logprobs": ("logprobs", "log_probs", "rollout_log_probs"),
}
_FORM = (
    'Write UTF-8 JSON Lines, such as {"prompt_ids": [1, 2], "completion_ids": [3], '
    '"logprobs": [-0.5]}.'
)


class Sample(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    temperature: float = 1.0
    candidates: list[list[int]] | None = None  # what each token was drawn among
    line: int = 0


class Limits(NamedTuple):
    vocabulary: int
    positions: int | None


def open_dump(path: Path) -> TextIO:
    try:
        # Only numbers are read, so it doesn't matter how any text beside them was encoded.
        return path.open(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise OSError(f"{path} can't be read: {error.strerror}.") from error


def read_samples(file: TextIO, limits: Limits, temperature: float) -> Iterator[Sample]:
    """`temperature` is for the records that give none."""
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
        try:
            if line.strip():
                yield _sample(_record(line), limits, temperature)._replace(line=number)
        except ValueError as error:
            raise ValueError(f"{file.name}, line {number}: {error}") from None


def _record(line: str) -> dict[str, Any]:
    if len(line) == _LONGEST_LINE:
        raise ValueError(f"it is over {_LONGEST_LINE >> 20} MiB long. {_FORM}")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}, column {error.colno}). {_FORM}") from None
    except RecursionError:
        raise ValueError(f"it is nested too deeply. {_FORM}") from None
    if not isinstance(record, dict):
        raise ValueError(f"it holds {_shown(record)}, which is not an object. {_FORM}")
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def _sample(record: dict[str, Any], limits: Limits, temperature: float) -> Sample:
    prompt, tokens = (_ids(*_field(record, name), limits) for name in ("prompt", "tokens"))
    key, logprobs = _field(record, "logprobs")
    if not prompt:
        raise ValueError("the prompt is empty, and a token is scored given those before it.")
    if len(logprobs) != len(tokens):
        raise ValueError(
            f"{key} has {len(logprobs)} entries for {len(tokens)} sampled tokens. Give one each."
        )
    for value in logprobs:
        if type(value) not in (int, float) or not -1e30 < value <= 1e-3:
            raise ValueError(f"{key} holds {_shown(value)}, which is not a logprob.")
    if limits.positions is not None and len(prompt) + len(tokens) > limits.positions:
        raise ValueError(
            f"it has {len(prompt) + len(tokens)} tokens; the model takes {limits.positions}."
        )
    temperature = record.get("temperature", temperature)
    if type(temperature) not in (int, float) or not (
        temperature == 0 or 1e-30 < temperature < 1e30
    ):
        raise ValueError(f"temperature is {_shown(temperature)}; it must be a number, 0 or more.")
    candidates = (
        _candidates(record["sampling_mask"], tokens, limits) if "sampling_mask" in record else None
    )
    # Engines report a greedy token's logprob at temperature 1.
    return Sample(prompt, tokens, logprobs, float(temperature or 1), candidates)


def _field(record: dict[str, Any], name: str) -> tuple[str, list[Any]]:
    found = [key for key in _KEYS[name] if key in record]
    if not found:
        raise ValueError(f"it has no {' or '.join(_KEYS[name])}. {_FORM}")
    key = found[0]
    if any(record[other] != record[key] for other in found[1:]):
        raise ValueError(f"it has {' and '.join(found)}, which differ. Keep one.")
    if not isinstance(record[key], list):
        raise ValueError(f"{key} is {_shown(record[key])}; it must be a list of numbers.")
    return key, record[key]


def _ids(key: str, values: list[Any], limits: Limits) -> list[int]:
    for value in values:
        whole = type(value) is int or (type(value) is float and value.is_integer())
        if not whole or not 0 <= value < limits.vocabulary:
            raise ValueError(
                f"{key} holds {_shown(value)}, but token ids are integers from 0 to "
                f"{limits.vocabulary - 1}."
            )
    return list(map(int, values))


def _candidates(mask: Any, tokens: list[int], limits: Limits) -> list[list[int]]:
    lists = isinstance(mask, list) and all(isinstance(ids, list) for ids in mask)
    if not lists or len(mask) != len(tokens):
        raise ValueError("sampling_mask must hold a list of ids for each sampled token.")
    candidates = [_ids("sampling_mask", [x for x in ids if x != -1], limits) for ids in mask]
    for token, ids in zip(tokens, candidates, strict=True):
        if ids and token not in ids:
            raise ValueError(f"token {token} is not in its own sampling_mask.")
    return candidates


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
