"""Times a trial's tiles, and picks the fastest of those whose sums are the default's."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from attnpin.bench.tuning.trials import Runs, Trial
from attnpin.kernels import graphs
from attnpin.kernels.triton import launch, tuned
from attnpin.records.errors import InvarianceError

# A smaller gain may be noise, and would cost another kernel's compilation.
_LEAST_GAIN = 1.02
_OTHER_SUMS = "its float32 sums differ from the default's"


@dataclass(frozen=True)
class Result:
    work: str
    default: str
    winner: str
    seconds: dict[str, float]  # of each tile that was not dropped
    dropped: dict[str, str]  # and why
    peer: str
    peer_seconds: float | None  # None where it can't do this work


def seconds(run: Callable[[], Tensor], device: torch.device) -> float:
    """The device's time for one call, with a cold L2 cache. A graph leaves out the host's."""
    _, replay = graphs.capture(run, device)
    with torch.cuda.device(device):
        timed = run if replay is None else replay.play
        return triton.testing.do_bench(timed, warmup=2, rep=10, return_mode="median") / 1000


def search(trial: Trial, device: torch.device) -> Result:
    gpu, runs, (default, *others) = launch.gpu(device), trial.prepare(), trial.tiles
    with tuned.trying(gpu, {}):
        expected, times = runs.sums(), {default: seconds(runs.ours, device)}
    dropped = {}
    for tile in others:
        with tuned.trying(gpu, {trial.work: tile}):
            if objection := _objection(runs, expected):
                dropped[tile] = objection
            else:
                times[tile] = seconds(runs.ours, device)
        if dropped.get(tile) == _OTHER_SUMS and tile in trial.defaults:
            raise InvarianceError(
                f"On {gpu.name} the default tiles {default} and {tile} give other sums for "
                f"{trial.work}. A row's bits then depend on its batch, tuned or not. Don't rely "
                "on invariance on this GPU with this Triton, and please report it."
            )
    fastest = min(times, key=times.__getitem__)
    winner = fastest if times[fastest] * _LEAST_GAIN < times[default] else default
    return Result(trial.work, default, winner, times, dropped, trial.peer, _of_peer(runs, device))


def _objection(runs: Runs, expected: Sequence[Tensor]) -> str | None:
    try:
        found = runs.sums()
    except (triton.TritonError, RuntimeError) as error:  # the compiler's passes raise the second
        return "it can't run here: " + str(error).strip().partition("\n")[0]
    return None if all(map(_same_bits, found, expected)) else _OTHER_SUMS


def _same_bits(a: Tensor, b: Tensor) -> bool:
    integer = torch.int32 if a.dtype == torch.float32 else torch.int16
    return torch.equal(a.view(integer), b.view(integer))


def _of_peer(runs: Runs, device: torch.device) -> float | None:
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # SDPA warns of each kernel that it can't use
            runs.peer()
    except RuntimeError:
        return None
    return seconds(runs.peer, device)
