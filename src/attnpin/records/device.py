"""A device as selection sees it, so that any machine's choice can be worked out on any other."""

from typing import NamedTuple


class Device(NamedTuple):
    type: str  # "cpu", "cuda", ...
    name: str = ""
    capability: tuple[int, int] = (0, 0)  # CUDA compute capability
    cudnn_version: int = 0  # as torch.backends.cudnn.version(); 0 if absent
