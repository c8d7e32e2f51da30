"""Writes the GPU, the versions and the GPU backends that can run here to the file named."""

import json
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import attnpin

PACKAGES = ("attnpin", "torch", "triton", "transformers", "pytest-xdist")
PACKAGES += ("vllm", "fla-core", "liger-kernel")  # peers


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def survey(device: str) -> dict[str, Any]:
    from attnpin.backends.registry import BACKENDS

    x = torch.zeros(1, 16, 2, 64, dtype=torch.bfloat16, device=device)
    rejected = {name: attnpin.explain(x, x, x, policy=name).rejected.get(name) for name in BACKENDS}
    gpu = torch.cuda.get_device_name(device) if x.is_cuda else "none"
    packages = {name: version(name) for name in PACKAGES}
    return {
        "versions": {"GPU": gpu, "Python": platform.python_version(), **packages},
        "backends": [name for name, reasons in rejected.items() if not reasons],
        "unavailable": {name: list(reasons) for name, reasons in rejected.items() if reasons},
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(survey("cuda")))
