"""Watch which backends run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from attnpin.dispatch.selection import Decision

# Each open record, by its list's id: the thread that opened it, and the list.
OPEN: dict[int, tuple[int, list[Decision]]] = {}


@contextmanager
def record() -> Iterator[list[Decision]]:
    """Collect the `Decision` of every eager call that runs inside the block. Changes nothing.

    Calls from other threads count too, as autograd's recomputation on a GPU must, unless that
    thread has a record of its own open.
    """
    calls: list[Decision] = []
    OPEN[id(calls)] = (threading.get_ident(), calls)
    try:
        yield calls
    finally:
        del OPEN[id(calls)]


def note(decision: Decision) -> None:
    records, thread = list(OPEN.values()), threading.get_ident()
    for _, calls in [entry for entry in records if entry[0] == thread] or records:
        calls.append(decision)
