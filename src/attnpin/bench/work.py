"""What a benchmark is: one piece of work, and the contenders that each do it."""

from collections.abc import Callable
from dataclasses import dataclass

OURS = "attnpin"

Run = Callable[[], object]


@dataclass(frozen=True)
class Work:
    group: str
    case: str
    contenders: dict[str, Run]  # OURS and its peers
    flops: float = 0  # useful ones only, if arithmetic is the limit
    bytes_read: float = 0  # if memory is the limit
    tokens: int = 0
    tokens_run_over_needed: float | None = None  # by attnpin
    tensor_bytes: int = 0  # of the inputs and outputs, where memory is the point
    result_bytes: int = 0  # the part of those that a run allocates
