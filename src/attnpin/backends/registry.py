"""Every backend, and the order in which `auto` tries them."""

from attnpin.backends.base import Backend
from attnpin.backends.cudnn import Cudnn
from attnpin.backends.flash2 import Flash2
from attnpin.backends.flash3 import Flash3
from attnpin.backends.flash4 import Flash4
from attnpin.backends.flex import Flex
from attnpin.backends.native import Native
from attnpin.backends.reference import Reference
from attnpin.backends.sdpa_efficient import SdpaEfficient
from attnpin.backends.sdpa_flash import SdpaFlash
from attnpin.backends.triton import Triton
from attnpin.records.request import Request

# One line per backend. `auto` tries them from the top, but for the exceptions in `order`.
_LISTED: tuple[Backend, ...] = (
    Native(),
    Flash3(),
    Flash4(),
    Flash2(),
    SdpaFlash(),
    Cudnn(),
    SdpaEfficient(),
    Triton(),
    Flex(),
    Reference(),
)

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in _LISTED}


def _led_by(*leaders: str) -> tuple[str, ...]:
    return tuple(sorted(BACKENDS, key=lambda name: (*leaders, name).index(name)))


# Each order names every backend, so that each gets to state its objections.
ORDER: dict[str, tuple[str, ...]] = {
    # On a CPU `flex` needs a C++ compiler and seconds to compile, so it runs only when asked for.
    "cpu": _led_by("native", "sdpa_flash", "reference"),
    "cuda": _led_by(),
}
# FlashAttention 3 and 4 are written for compute capabilities 9 to 11, and only ported to others.
_OTHER_GPUS = _led_by("flash2")
# Invariance by construction beats invariance that a self-test has merely failed to refute.
_INVARIANT_GPU = _led_by("triton")


def order(request: Request) -> tuple[str, ...]:
    """Every backend's name, most preferred first. Reads only the device and `invariant`."""
    device = request.device
    if device.type != "cuda":
        return ORDER["cpu"]
    if request.invariant:
        return _INVARIANT_GPU
    return ORDER["cuda"] if 9 <= device.capability[0] <= 11 else _OTHER_GPUS
