"""Read what an engine sampled, from JSON or JSON Lines, a record at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from attnpin.parity.compare_responses import Record, Responses, Spellings, is_response

_LONGEST_LINE = 2**28  # characters
# What may lie between records: a list's punctuation, and the framing of server-sent events.
_BETWEEN = re.compile(
    r"(?:[\s\[\],\ufeff\x1a]|data: *\[DONE\]|data:|^(?:event|id|retry|):.*)*+", re.M
)
# What vLLM, TRL, SGLang and verl call them.
_KEYS = {
    "prompt": ("prompt_ids", "prompt_token_ids", "input_ids"),
    "tokens": ("completion_ids", "token_ids", "output_ids", "response_ids"),
    "logprobs": ("logprobs", "log_probs", "rollout_log_probs"),
}
_FORM = (
    'Write UTF-8 JSON Lines, such as {"prompt_ids": [1, 2], "completion_ids": [3], '
    '"logprobs": [-0.5]}, or save an OpenAI-style server\'s responses.'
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
        # It doesn't matter how any text beside the numbers was encoded.
        return path.open(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        hint = " A server's URL begins with http://." * bool(re.search(r":\d+", str(path)))
        raise OSError(f"{path} can't be read: {error.strerror}.{hint}") from error


def read_samples(
    file: TextIO, limits: Limits, temperature: float, spellings: Spellings = dict
) -> Iterator[Sample]:
    """`temperature` is for the records that give none."""
    return samples_in(_records(file), f"{file.name}, line", limits, temperature, spellings)


def samples_in(
    records: Iterable[tuple[int, Record]],
    place: str,
    limits: Limits,
    temperature: float,
    spellings: Spellings,
) -> Iterator[Sample]:
    """An error names `place`, and then the number that came with the record."""
    responses, number = Responses(spellings), 0

    def checked(found: Iterable[tuple[int, Record]]) -> Iterator[Sample]:
        try:
            for line, record in found:
                yield _sample(record, limits, temperature)._replace(line=line)
        except ValueError as error:
            raise ValueError(f"{place} {number}: {error}") from None

    for number, record in records:
        is_plain = not is_response(record) or not record.keys().isdisjoint(_KEYS["logprobs"])
        yield from checked([(number, record)] if is_plain else responses.add(record, number))
    yield from checked(responses.rest())


def _records(file: TextIO) -> Iterator[tuple[int, Record]]:
    """Each object and the line on which it starts. Only one that spans lines reads the rest."""
    number, decoder = 1, json.JSONDecoder()
    while text := file.readline(_LONGEST_LINE):
        end = counted = 0
        while (start := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            number, counted = number + text.count("\n", counted, start), start
            try:
                record, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                is_cut = getattr(error, "pos", 0) == len(text) < _LONGEST_LINE
                if is_cut and (rest := file.read(_LONGEST_LINE - len(text))):
                    text, end = text + rest, start
                    continue
                problem = _problem(error, text, start)
                raise ValueError(f"{file.name}, line {number}: {problem}. {_FORM}") from None
            if not isinstance(record, dict):
                problem = f"it holds {_shown(record)}, which is not an object"
                raise ValueError(f"{file.name}, line {number}: {problem}. {_FORM}")
            yield number, {k.strip().lower(): x for k, x in record.items() if x is not None}
        number += text.count("\n", counted)


def _problem(error: Exception, text: str, start: int) -> str:
    if len(text) == _LONGEST_LINE:
        return f"it is not JSON that ends within {_LONGEST_LINE >> 20} MiB"
    if isinstance(error, json.JSONDecodeError):
        later = text.count("\n", start, min(error.pos, len(text.rstrip())))
        where = f"{later} lines on, in column" if later else "column"
        return f"it is not JSON ({error.msg}, {where} {error.colno})"
    return (
        "it is nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
    )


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
