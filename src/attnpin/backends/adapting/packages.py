"""Look for an optional package, and survive whatever state it is in."""

import importlib
from importlib import metadata

from attnpin.backends.base import Installation


def find_package(distribution: str, module: str, function: str, install: str) -> Installation:
    """Metadata says whether it is installed, and only an import says whether it works.

    Neither is enough alone: FlashAttention 2 and 4 both provide `flash_attn` and
    `flash_attn.cute`, and a wheel built for another torch has sound metadata.
    """
    try:
        version = metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return Installation(problem=f"{distribution} is not installed", remedy=install)
    except Exception as error:
        problem = f"the metadata of {distribution} can't be read: {_told(error)}"
        return Installation(problem=problem, remedy=_reinstall(distribution, install))
    try:
        getattr(importlib.import_module(module), function)
    except (Exception, SystemExit) as error:
        problem = f"{distribution} {version} is installed, but importing it raised {_told(error)}"
        return Installation(version, problem, _reinstall(distribution, install))
    return Installation(version)


def _told(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _reinstall(distribution: str, install: str) -> str:
    return f"reinstall it for this torch and CUDA: pip uninstall {distribution}; {install}"
