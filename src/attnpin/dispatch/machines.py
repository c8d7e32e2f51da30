"""The machine that selection answers for: this one, or one described by its records."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

import torch

from attnpin.backends.base import Backend, Installation
from attnpin.dispatch.self_test import self_test
from attnpin.records.device import Device
from attnpin.records.request import Request

# The cuDNN that torch's CUDA wheels bundle.
_CUDNN = 91900

KNOWN_DEVICES = {
    "t4": Device("cuda", "NVIDIA T4", (7, 5), _CUDNN),
    "a100": Device("cuda", "NVIDIA A100", (8, 0), _CUDNN),
    "a10": Device("cuda", "NVIDIA A10", (8, 6), _CUDNN),
    "rtx3090": Device("cuda", "NVIDIA RTX 3090", (8, 6), _CUDNN),
    "l4": Device("cuda", "NVIDIA L4", (8, 9), _CUDNN),
    "l40s": Device("cuda", "NVIDIA L40S", (8, 9), _CUDNN),
    "rtx4090": Device("cuda", "NVIDIA RTX 4090", (8, 9), _CUDNN),
    "h100": Device("cuda", "NVIDIA H100", (9, 0), _CUDNN),
    "h200": Device("cuda", "NVIDIA H200", (9, 0), _CUDNN),
    "b200": Device("cuda", "NVIDIA B200", (10, 0), _CUDNN),
    "rtx5090": Device("cuda", "NVIDIA RTX 5090", (12, 0), _CUDNN),
}


@cache
def device_record(device: torch.device) -> Device:
    if device.type != "cuda" or not torch.cuda.is_available():
        return Device(device.type)
    found = torch.cuda.get_device_properties(device)
    cudnn = torch.backends.cudnn.version() or 0
    return Device("cuda", found.name, (found.major, found.minor), cudnn)


@cache
def installation(backend: Backend) -> Installation:
    """`backend.installation()`, once per process."""
    try:
        return backend.installation()
    except Exception as error:  # whatever a broken package does, the other backends still run
        return Installation(problem=f"{type(error).__name__}: {error}", remedy="reinstall it")


@dataclass(frozen=True)
class LocalMachine:
    device: torch.device

    def installation(self, backend: Backend) -> Installation:
        return installation(backend)

    def self_test(self, backend: Backend, request: Request) -> str | None:
        return self_test(backend, request, self.device)


@dataclass(frozen=True)
class AssumedMachine:
    """Every backend but the `missing` is installed on it, and every self-test passes."""

    missing: Collection[str] = ()

    def installation(self, backend: Backend) -> Installation:
        if backend.name in self.missing:
            return Installation(problem="not assumed to be installed")
        return Installation()

    def self_test(self, backend: Backend, request: Request) -> str | None:
        return None
