"""Judge each type in a forked child, so that none can hang, exhaust or taint the sweep."""

import faulthandler
import multiprocessing
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

from sweep.outcomes import CRASHED, Outcome, Result

Judge = Callable[[str, str], Result]
MORE_MEMORY = 4 * 2**30


def run_all(
    judge: Judge, types: Iterable[tuple[str, str]], jobs: int, seconds: int
) -> Iterator[Result]:
    """The result for each model type and kind, as it finishes."""
    context = multiprocessing.get_context("fork")
    waiting, running = list(types), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            names = waiting.pop(0)
            reader, writer = context.Pipe(duplex=False)
            child = context.Process(
                target=_child, args=(judge, names, seconds, writer), daemon=True
            )
            child.start()
            writer.close()
            running[reader] = child, names
        for reader in wait(list(running)):
            child, names = running.pop(reader)
            try:
                result = reader.recv()
            except EOFError:
                result = None
            child.join()
            reader.close()
            yield result or Result(*names, CRASHED, outcomes=[_death(child.exitcode, seconds)])


def _child(judge: Judge, names: tuple[str, str], seconds: int, writer: Connection) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.enable(sys.__stderr__)  # a child that dies can only print where it was
    faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
    signal.alarm(seconds)
    if (usage := Path("/proc/self/statm")).exists():
        limit = int(usage.read_text().split()[0]) * resource.getpagesize() + MORE_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    result = judge(*names)
    result.seconds = round(time.process_time(), 2)
    writer.send(result)


def _death(status: int, seconds: int) -> Outcome:
    if status == -signal.SIGALRM:
        return Outcome("process", CRASHED, f"took more than {seconds} s")
    return Outcome("process", CRASHED, f"ended with status {status}")
