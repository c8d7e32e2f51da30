"""What `attnpin tune` found, in the user's cache.

The file holds only names. Tiles come from the tables in the code, and a name only picks among
those that keep the order of every sum. A checksum keeps out a name that `tune` did not put there,
and so did not compare with the default on this GPU.
"""

import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import triton

from attnpin.kernels.triton.launch import Gpu

_Tile = TypeVar("_Tile")
logger = logging.getLogger("attnpin")


class Choices(NamedTuple, Generic[_Tile]):
    work: str
    default: _Tile
    tiles: dict[str, _Tile]  # by name, the default first

    @staticmethod
    def among(work: str, default: Any, *others: Any) -> "Choices[Any]":
        return Choices(work, default, {str(tile): tile for tile in (default, *others)})

    def chosen(self, gpu: Gpu) -> _Tile:
        return self.tiles.get(_in_force(gpu).get(self.work, ""), self.default)


class Stored(NamedTuple):
    winners: dict[str, str]  # a tile's name for each work
    problem: str | None = None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def path(gpu: Gpu) -> Path:
    """Environments with other versions keep their own files side by side."""
    name = f"{gpu.name} x{gpu.processors} attnpin {_version()} triton {triton.__version__}"
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(folder, "attnpin", re.sub(r"[^\w.]+", "-", name) + ".json")


@cache
def _version() -> str:
    try:
        return metadata.version("attnpin")
    except metadata.PackageNotFoundError:
        return "unknown"


@cache
def _kernels() -> str:
    """A checkout's kernels change while its version does not."""
    return _digest([x.read_text("utf-8") for x in sorted(Path(__file__).parent.glob("*.py"))])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _document(made_for: Any, winners: Any) -> dict[str, Any]:
    return {"for": made_for, "winners": winners, "checksum": _digest([made_for, winners])}


def _made_for(gpu: Gpu) -> dict[str, Any]:
    versions = {"attnpin": _version(), "triton": triton.__version__, "kernels": _kernels()}
    return {"gpu": gpu.name, "processors": gpu.processors, **versions}


def read(gpu: Gpu) -> Stored:
    try:
        found = json.loads(path(gpu).read_bytes())
        intact = found == _document(found["for"], dict(found["winners"]))
    except FileNotFoundError:
        return Stored({}, "is missing")
    except OSError as error:
        return Stored({}, f"can't be read ({error.strerror})")
    except (ValueError, TypeError, KeyError, RecursionError):
        intact = False
    if not intact or not all(isinstance(name, str) for name in found["winners"].values()):
        return Stored({}, "is damaged, or was edited")
    if found["for"] != _made_for(gpu):
        return Stored({}, "is stale: it is for another GPU, or other kernels")
    return Stored(found["winners"])


_loaded: dict[Gpu, dict[str, str]] = {}


def _in_force(gpu: Gpu) -> dict[str, str]:
    """Read once, so that no kernel is new to a process by the time that it captures a graph."""
    if gpu not in _loaded:
        _loaded[gpu], problem = read(gpu)
        if problem:
            message = "attnpin: using the default tiles, since %s %s. `attnpin tune` writes it."
            logger.warning(message, path(gpu), problem)
    return _loaded[gpu]


@contextmanager
def trying(gpu: Gpu, winners: dict[str, str]) -> Iterator[None]:
    """The whole process acts as if the file held these."""
    before, _loaded[gpu] = _loaded.get(gpu), winners
    try:
        yield
    finally:
        if before is None:
            del _loaded[gpu]
        else:
            _loaded[gpu] = before


def keep(gpu: Gpu, work: str, name: str) -> None:
    """Add to the file, for later processes. They see the old one or the new, never a part."""
    file, winners = path(gpu), read(gpu).winners | {work: name}
    draft = file.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(json.dumps(_document(_made_for(gpu), winners), indent=1) + "\n")
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(
            f"{file} can't be written: {error.strerror}. Set XDG_CACHE_HOME to a folder that can."
        ) from error
