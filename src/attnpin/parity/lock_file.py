"""The lock file's format. Every version that was ever written must stay readable.

A reader ignores fields that it doesn't know, so adding one that must be compared, or changing what
a field or the fingerprint means, takes a new `FORMAT_VERSION`.
"""

import json
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from attnpin.records.policy import Policy, canonical

FORMAT = "attnpin lock"
FORMAT_VERSION = 3
PathLike = str | os.PathLike[str]

_LARGEST = 2**20  # bytes; anything larger is some other file, perhaps the weights
_REWRITE = "Copy it again, or write a new one with `attnpin lock MODEL -o FILE`."


class Lock(NamedTuple):
    model: str | None  # where to load it from; never a reason to fail, since copies have new names
    policy: Policy
    backend: str
    backend_version: str | None
    dtype: str
    device: str
    numerics_version: int
    torch_version: str
    transformers_version: str
    probe_sha256: str
    # None in version 1.
    settings: dict[str, Any] | None = None
    buffers: dict[str, str] | None = None
    kernels: str | None = None  # None before version 3

    @property
    def version(self) -> int:
        return 1 if self.settings is None else 2 if self.kernels is None else 3

    def as_json(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _FIELDS[self.version]}
        fields["policy"] = policy_as_json(self.policy)
        return {"format": FORMAT, "format_version": self.version, **fields}


def policy_as_json(policy: Policy) -> dict[str, Any]:
    return {
        "backend": list(canonical(policy.backend or "auto", "backend")),
        "exclude": list(policy.exclude),
        "deterministic": policy.deterministic,
        "invariant": policy.invariant,
    }


class _Kind(NamedTuple):
    words: str
    accepts: Callable[[Any], object]


_TEXT = _Kind("text", lambda value: isinstance(value, str) and value)
_TEXT_OR_NULL = _Kind("text or null", lambda value: value is None or _TEXT.accepts(value))
_COUNT = _Kind("a whole number from 1", lambda value: type(value) is int and value >= 1)
_SWITCH = _Kind("true or false", lambda value: isinstance(value, bool))
_NAMES = _Kind(
    "a list of backend names",
    lambda value: isinstance(value, list) and all(map(_TEXT.accepts, value)),
)
_OBJECT = _Kind("an object", lambda value: isinstance(value, dict))
_VERSION_1 = {
    "model": _TEXT_OR_NULL,
    "policy": _OBJECT,
    "backend": _TEXT,
    "backend_version": _TEXT_OR_NULL,
    "dtype": _TEXT,
    "device": _TEXT,
    "numerics_version": _COUNT,
    "torch_version": _TEXT,
    "transformers_version": _TEXT,
    "probe_sha256": _Kind(
        "64 lower-case hexadecimal digits",
        lambda value: isinstance(value, str) and re.fullmatch("[0-9a-f]{64}", value),
    ),
}
_SETTINGS = _Kind(
    "an object that holds no other",
    lambda value: isinstance(value, dict) and not any(map(_OBJECT.accepts, value.values())),
)
_DIGESTS = _Kind(
    "an object that gives each name 16 lower-case hexadecimal digits",
    lambda value: (
        isinstance(value, dict)
        and all(
            isinstance(one, str) and re.fullmatch("[0-9a-f]{16}", one) for one in value.values()
        )
    ),
)
_VERSION_2 = {**_VERSION_1, "settings": _SETTINGS, "buffers": _DIGESTS}
_FIELDS = {1: _VERSION_1, 2: _VERSION_2, 3: {**_VERSION_2, "kernels": _TEXT}}
_POLICY = {"backend": _NAMES, "exclude": _NAMES, "deterministic": _SWITCH, "invariant": _SWITCH}


def read(path: PathLike) -> Lock:
    path = _as_path(path)
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise type(error)(f"The lock file {path} can't be read: {error.strerror}.") from None
    try:
        return _parse(_decode(data))
    except ValueError as error:
        raise ValueError(f"The lock file {path} {error}") from None
    except RecursionError:
        raise ValueError(f"The lock file {path} is nested too deeply to be one.") from None


def write(lock: Lock, path: PathLike) -> None:
    """Whatever happens, and however many ranks write at once, `path` holds one whole file."""
    target = destination(path)
    draft = target.with_name(f".attnpin-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("x", encoding="ascii", newline="\n") as file:
            file.write(json.dumps(lock.as_json(), indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise type(error)(f"The lock file {path} can't be written: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)


def destination(path: PathLike) -> Path:
    """The file that `write` would replace. Worth asking before the slow part."""
    target = Path(os.path.realpath(_as_path(path)))
    if target.exists() and not target.is_file():
        raise OSError(f"The lock file {path} can't be written: it is not a file. Name a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"The lock file {path} can't be written: there is no folder {target.parent}. Create it."
        )
    return target


def _as_path(path: PathLike) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"The lock file is given as {path!r}. Pass its path.")
    return Path(os.path.expanduser(path))  # pathlib's raises for an unknown user


def _decode(data: bytes) -> Any:
    if len(data) > _LARGEST:
        raise ValueError("is far too large to be one. Check the path.")
    try:
        # With or without a byte-order mark; PowerShell's `>` writes UTF-16.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ValueError(f"is not UTF-8 text. {_REWRITE}") from None
    if not text.strip():
        raise ValueError(f"is empty. {_REWRITE}")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_float=_number)
    except json.JSONDecodeError as error:
        opened = text.lstrip().startswith("{") and text.count("{") > text.count("}")
        raise ValueError(
            f"{'is truncated, and so ' if opened else 'is '}not valid JSON (line {error.lineno}, "
            f"column {error.colno}: {error.msg}). {_REWRITE}"
        ) from None


def _number(text: str) -> float:
    """To JSON, and to programs that rewrite it, 1.0 is 1."""
    return int(float(text)) if float(text).is_integer() else float(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields and fields[name] != value:
            raise ValueError(
                f"gives {json.dumps(name)} two values, as a bad merge would. {_REWRITE}"
            )
        fields[name] = value
    return fields


def _parse(content: Any) -> Lock:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(
            f'is not one of attnpin\'s: it lacks "format": "{FORMAT}". Check the path.'
        )
    version = _take(content, {"format_version": _COUNT})["format_version"]
    if version > FORMAT_VERSION:
        raise ValueError(
            f"has format version {version}, which is newer than this attnpin can read "
            f"({FORMAT_VERSION}). Upgrade attnpin."
        )
    fields = _take(content, _FIELDS[version])
    said = _take(fields["policy"], _POLICY, "policy.")
    try:
        fields["policy"] = Policy(**said)
    except ValueError as error:
        raise ValueError(f"holds a policy that this attnpin can't take: {error}") from None
    return Lock(**fields)


def _take(content: dict[str, Any], kinds: dict[str, _Kind], prefix: str = "") -> dict[str, Any]:
    for name, kind in kinds.items():
        if name not in content:
            raise ValueError(f'has no "{prefix}{name}" field. {_REWRITE}')
        if not kind.accepts(content[name]):
            raise ValueError(
                f'gives "{prefix}{name}" as {json.dumps(content[name])[:80]}; it must be '
                f"{kind.words}. {_REWRITE}"
            )
    return {name: content[name] for name in kinds}
