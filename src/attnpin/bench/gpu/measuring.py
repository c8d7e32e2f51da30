"""Checks, times and profiles the contenders for one piece of work.

They take the device one after another, since their caches wouldn't fit in it together.
"""

import gc
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnpin
from attnpin.bench.timing import interleave
from attnpin.bench.work import OURS

POLICY = attnpin.Policy("triton", invariant=True)
DTYPE = torch.bfloat16
STRONGEST = "the strongest peer"
_BUDGET_S = 0.3
_KERNELS_LISTED = 12

Run = Callable[[], Any]
# Sets itself up, gives its run, and then frees what it took.
Contender = Callable[[], AbstractContextManager[Run]]
Normal = Callable[..., Tensor]
Row = dict[str, Any]


class Contest(NamedTuple):
    contenders: dict[str, Contender]  # OURS, then the peers, the most telling first
    gap: Callable[[Any], float]  # how far a run's result is from the right one
    reserving: tuple[str, ...] = ()  # those that take a share of the memory, whatever they need


class Benchmark(NamedTuple):
    name: str
    targets: Mapping[str, float]  # shares of these peers' speed, to reach on an H100
    contest: Callable[..., Contest]
    sizes: tuple[Any, ...]
    calls: int = 20  # for each timing
    tolerance: float = 0.02
    lean: bool = False  # the targets are to be reached in no more memory
    profiled: bool = True


def gap(found: Tensor, expected: Tensor) -> float:
    """As a share of the right values' spread: 1.4 for unrelated ones, whatever their mean."""
    found, expected = found.detach().flatten().float(), expected.detach().flatten().float()
    return float((found - expected).norm() / (expected - expected.mean()).norm())


def as_it_is(run: Run) -> Contender:
    return lambda: nullcontext(run)


def graphed(run: Run, device: torch.device) -> Run:
    """`run` as a CUDA graph, on a device that has them. It is called twice on the way."""
    run()  # compiles
    if not _is_gpu(device):
        return run
    # A wait during the capture would leave the stream unusable for all that follows.
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    return partial(_replay, graph, result, run)


def _replay(graph: Any, result: Any, owner: Run) -> Any:
    """`owner` keeps alive the tensors that the graph reads."""
    graph.replay()
    return result


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _repeat(run: Run, calls: int, device: torch.device) -> None:
    """For the wall clock, so that the host's share counts where the GPU outruns it."""
    for _ in range(calls):
        run()
    torch.get_device_module(device).synchronize()


def _peak_bytes(run: Run) -> int:
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated()


def _time_by_kernel(run: Run, device: torch.device) -> Row:
    """Without a GPU, torch's operators stand for kernels."""
    kind = device.type.upper()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as log:
        _repeat(run, 1, device)
    counts: Counter[str] = Counter()
    times: Counter[str] = Counter()
    for event in log.events() or ():
        if event.device_type.name == kind:
            counts[event.name] += 1
            times[event.name] += event.time_range.elapsed_us()
    kernels = [
        {"name": name, "launches": counts[name], "milliseconds": microseconds / 1000}
        for name, microseconds in times.most_common(_KERNELS_LISTED)
    ]
    return {"launches": counts.total(), "busy_ms": times.total() / 1000, "kernels": kernels}


@contextmanager
def _noting_failure(record: Row, key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        record[key] = f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def _findings(
    benchmark: Benchmark, contest: Contest, name: str, device: torch.device
) -> Iterator[Row]:
    """The surest first. Memory counts weights and caches, but not what setting up left behind."""
    gc.collect()
    before = torch.cuda.memory_allocated() if _is_gpu(device) else 0
    with contest.contenders[name]() as run:
        distance = contest.gap(run())
        if not distance < benchmark.tolerance:
            raise ValueError(f"its result is {distance:.1%} away from the right one")
        timing = interleave({name: partial(_repeat, run, benchmark.calls, device)}, _BUDGET_S)[name]
        milliseconds = 1000 * timing.median_s / benchmark.calls
        yield {"gap": distance, "milliseconds": milliseconds, "spread": timing.spread}
        if _is_gpu(device) and name not in contest.reserving:
            yield {"peak_bytes": _peak_bytes(run) - before}
        if benchmark.profiled:
            yield _time_by_kernel(run, device)


def _contest(benchmark: Benchmark, device: str) -> Contest:
    torch.compiler.reset()  # or new shapes would soon use up Dynamo's recompilations
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device, dtype=DTYPE)
    return benchmark.contest(normal, *benchmark.sizes)


def _verdicts(benchmark: Benchmark, found: dict[str, Row], finished: bool) -> list[Row]:
    """One for each target. None is called met while a stronger peer may be yet to run."""
    timed = {name: row for name, row in found.items() if "milliseconds" in row}
    ours, verdicts = timed.pop(OURS, None), []
    if ours is None or not timed:
        return []
    for wanted, target in (benchmark.targets or {STRONGEST: 0.0}).items():
        peer = min(timed, key=lambda x: timed[x]["milliseconds"]) if wanted == STRONGEST else wanted
        if peer not in timed:
            continue
        speed = timed[peer]["milliseconds"] / ours["milliseconds"]
        peaks = ours.get("peak_bytes"), timed[peer].get("peak_bytes")
        memory = peaks[0] / peaks[1] if peaks[0] and peaks[1] else None
        met = None
        if target and (speed < target or (benchmark.lean and memory and memory > 1)):
            met = False
        elif target and (finished or wanted != STRONGEST) and (memory or not benchmark.lean):
            met = True
        verdict = {
            "peer": peer,
            "speed": speed,
            "memory": memory,
            "target": target or None,
            "met": met,
        }
        verdicts.append(verdict)
    return verdicts


def measure(benchmark: Benchmark, device: str, row: Row, save: Callable[[], None]) -> None:
    """Fills in `row`, with a call to `save` after each finding.

    A peer that can't run, or gives a wrong result, gets a reason in place of a time. If we do,
    the row has an error.
    """
    found: dict[str, Row] = {}
    row.update(name=benchmark.name, lean=benchmark.lean, contenders=found)

    def publish(finished: bool) -> None:
        row.update(finished=finished, verdicts=_verdicts(benchmark, found, finished))
        save()

    publish(False)
    with _noting_failure(row, "error"):
        contest = _contest(benchmark, device)
        for name in contest.contenders:
            print(f"{benchmark.name}: {name}", flush=True)
            own = found[name] = {}
            with _noting_failure(own, "failure"):
                for finding in _findings(benchmark, contest, name, torch.device(device)):
                    own.update(finding)
                    publish(False)
            if "milliseconds" not in found[OURS]:
                row["error"] = own["failure"]
                break
    publish(True)


def warm_up(benchmark: Benchmark, device: str) -> None:
    """What fails here is only logged, since `measure` will meet it again."""
    with _noting_failure({}, ""):
        for contender in _contest(benchmark, device).contenders.values():
            with _noting_failure({}, ""), contender() as run:
                run()
