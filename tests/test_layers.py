"""Imports point one way."""

import ast
from pathlib import Path

import attnpin

PACKAGE = Path(attnpin.__file__).parent
# A layer may import from its own row and those below.
LAYERS = (
    {"__init__", "__main__"},
    {"cli"},
    {"bench"},
    {"integrations"},
    {"pinning"},
    {"parity"},
    {"rl"},
    {"engine"},
    {"hf"},
    {"distributed"},
    {"invariance"},
    {"dispatch"},
    {"backends"},
    {"ops"},
    {"kernels"},
    {"padding"},
    {"records"},
    {"compat"},
)
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_layer_imports_one_above_it():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in PACKAGE.rglob("*.py")
        for name in imported(path)
        if name.startswith("attnpin.")
        and DEPTH.get(name.split(".")[1], 0)
        < DEPTH[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert upward == []
