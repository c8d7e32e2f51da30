"""Read a file of prompts: plain text with one on each line, JSON, or JSON Lines."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

# Text, or a conversation for the tokenizer's chat template.
Prompt = str | list[dict[str, Any]]

DEFAULT_PROMPTS: list[Prompt] = [
    "The capital of France is",
    "Write a function that returns the n-th Fibonacci number, and explain how it works.",
    "Once upon a time",
    "If a train travels 60 miles in an hour and a half, then its average speed is",
]

_LARGEST = 2**28  # bytes
_FORMS = "Use a text file with one prompt on each line, a JSON list, or JSON Lines."
_KEYS = ("prompt", "messages", "text", "question")
_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".parquet", ".arrow", ".yaml", ".yml", ".toml")
# UTF-32's marks begin with UTF-16's, so they come first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_prompts(path: Path) -> list[Prompt]:
    suffix = path.suffix.lower()
    if suffix in _TABLES:
        raise ValueError(f"--prompts {path} is a {suffix} file, which is not read. {_FORMS}")
    text = _text(path)
    prompts: list[Prompt] = [line.strip() for line in text.split("\n") if line.strip()]
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\{\s*"|\[\s*["{])', text):
        try:
            prompts = _from_json(text, path)
        except ValueError:
            if suffix != ".txt":  # where a prompt may well begin with some JSON
                raise
    if not prompts:
        raise ValueError(f"--prompts {path} holds no prompt. {_FORMS}")
    return prompts


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise OSError(f"--prompts {path} can't be read: {error.strerror}.") from error
    if len(data) > _LARGEST:
        raise ValueError(f"--prompts {path} is over {_LARGEST >> 20} MiB. Give a sample of it.")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"--prompts {path} is not valid {encoding.upper()} on line {line}. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise ValueError(f"--prompts {path} holds NUL bytes. Save it as UTF-8 text.")
    # Files that were joined end to end carry a byte-order mark at each seam.
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "").rstrip("\x1a"))


def _from_json(text: str, path: Path) -> list[Prompt]:
    try:
        return [_prompt(record, path, n) for n, record in enumerate(_records(text, path), 1)]
    except RecursionError:
        raise ValueError(f"--prompts {path} is JSON that is nested too deeply. {_FORMS}") from None


def _records(text: str, path: Path) -> list[Any]:
    """Every JSON value in the file, whether they come in a list or one after another."""
    values, decoder, rest = [], json.JSONDecoder(), text.lstrip()
    position = len(text) - len(rest)
    while position < len(text):
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"--prompts {path} is not valid JSON on line {error.lineno}, column {error.colno}: "
                f"{error.msg}. {_FORMS}"
            ) from error
        except ValueError as error:  # a number of thousands of digits
            raise ValueError(f"--prompts {path} can't be read as JSON: {error}") from error
        values.append(value)
        position = re.compile(r"\s*").match(text, end).end()  # type: ignore[union-attr]
    if len(values) != 1:
        return values
    (only,) = values
    if isinstance(only, dict) and isinstance(only.get("prompts"), list):
        return only["prompts"]
    return only if isinstance(only, list) and not _is_conversation(only) else values


def _is_conversation(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(isinstance(t, dict) and {"role", "content"} <= set(t) for t in turns)


def _prompt(record: Any, path: Path, number: int) -> Prompt:
    value = record
    if isinstance(record, dict):
        fields = {key.strip().lower(): field for key, field in record.items()}
        value = next((fields[key] for key in _KEYS if key in fields), None)
    if (isinstance(value, str) and value.strip()) or _is_conversation(value):
        return value
    raise ValueError(
        f"--prompts {path}: record {number} is {json.dumps(record)[:60]}; it must be some text, a "
        f"list of chat messages, or an object with one of those under {' or '.join(_KEYS)}."
    )
