"""The named sets of kernels that the operators run on."""

from collections.abc import Sequence
from typing import NamedTuple


class KernelSet(NamedTuple):
    device_type: str
    package: str  # which has the modules `primitives` and `recurrent`
    numerics: int  # goes up whenever the bits of any of its kernels change


# Each has the name of the backend that attends beside it.
KERNEL_SETS = {
    "native": KernelSet("cpu", "attnpin.kernels.cpu", 1),
    "triton": KernelSet("cuda", "attnpin.kernels.triton", 2),
}
DEFAULTS = {"cpu": "native", "cuda": "triton"}


def chosen_by(backends: Sequence[str]) -> str | None:
    """The set that a pin asks for by its first backend, unless that is a device's default."""
    name = backends[0]
    return name if name in KERNEL_SETS and name not in DEFAULTS.values() else None


def set_for(device_type: str, chosen: str | None = None) -> str:
    if chosen is not None and KERNEL_SETS[chosen].device_type == device_type:
        return chosen
    if device_type not in DEFAULTS:
        raise ValueError(
            f"attnpin has no invariant kernels for a tensor on {device_type!r}. "
            "Move it to a CPU or CUDA."
        )
    return DEFAULTS[device_type]


def numerics_version(device_type: str) -> int:
    """That of a device type's default set."""
    return KERNEL_SETS[set_for(device_type)].numerics
