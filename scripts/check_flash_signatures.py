"""Check the signatures of the FlashAttention mocks against the published packages.

Downloads the newest flash-attn and flash-attn-4 with pip, compiling nothing, and reads their
source. FlashAttention 3 isn't published by itself, so it is read from flash-attn's `hopper` folder.
Exits 1 if a signature differs, and 2 if the source can't be had.
"""

import argparse
import ast
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

MOCKS = Path(__file__).parents[1] / "tests" / "support" / "flash_mocks.py"
# The mock's class: the distribution that holds the real functions, and their file.
SOURCES = {
    "Flash2": ("flash-attn", "flash_attn/flash_attn_interface.py"),
    "Flash3": ("flash-attn", "hopper/flash_attn_interface.py"),
    "Flash4": ("flash-attn-4", "flash_attn/cute/interface.py"),
}
# In the repository, and required by the adapter, but newer than flash-attn 2.8.3's `hopper`.
UNPUBLISHED = {"Flash3": {"return_attn_probs=False"}}


def signatures(body):
    """Each function's parameters, in order and with their defaults, by its name."""
    found = {}
    for function in body:
        if isinstance(function, ast.FunctionDef):
            given = function.args
            defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
            pairs = zip(given.args + given.kwonlyargs, defaults + given.kw_defaults, strict=True)
            found[function.name] = [
                name.arg if default is None else f"{name.arg}={ast.unparse(default)}"
                for name, default in pairs
            ]
    return found


def differences(generation, source):
    """How the mocks of one generation differ from the functions in `source`."""
    classes = ast.parse(MOCKS.read_text(encoding="utf-8")).body
    mock = next(node for node in classes if getattr(node, "name", None) == generation)
    published = signatures(ast.parse(source).body)
    for name, ours in signatures(mock.body).items():
        theirs = published.get(name)
        if theirs is None:
            yield f"{name} is not in the package"
            continue
        ours = [x for x in ours if x in theirs or x not in UNPUBLISHED.get(generation, ())]
        if ours != theirs:
            added, removed = (
                [x for x in theirs if x not in ours],
                [x for x in ours if x not in theirs],
            )
            change = f"the package has {added}, the mock {removed}"
            yield f"{name}: {change if added or removed else 'the order differs'}"


def download(distribution, folder):
    """The path of the distribution's newest wheel or source archive."""
    folder = Path(folder, distribution)
    if not folder.exists():
        # For a source archive pip runs setup.py to get its metadata, which needs this torch.
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--pre"]
        command += ["--no-build-isolation", "--dest", str(folder), distribution]
        environment = {**os.environ, "FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"}
        subprocess.run(command, check=True, env=environment, capture_output=True, text=True)
    return next(folder.iterdir())


def read(archive, member):
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            return wheel.read(member)
    with tarfile.open(archive) as source:
        return source.extractfile(f"{archive.name.removesuffix('.tar.gz')}/{member}").read()


def check(checkout, folder):
    status = 0
    for generation, (distribution, member) in SOURCES.items():
        origin = checkout or download(distribution, folder)
        source = (checkout / member).read_bytes() if checkout else read(origin, member)
        found = list(differences(generation, source))
        print(f"{generation} against {origin.name}/{member}: {'DIFFERS' if found else 'same'}")
        for difference in found:
            print(f"  {difference}")
        status |= bool(found)
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkout", type=Path, help="read a clone of flash-attention instead")
    checkout = parser.parse_args().checkout
    try:
        with tempfile.TemporaryDirectory() as folder:
            return check(checkout, folder)
    except subprocess.CalledProcessError as error:
        print(f"pip could not download the package:\n{error.stderr}", file=sys.stderr)
    except (OSError, KeyError) as error:
        print(f"The source can't be read: {error}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
