"""Ctrl-C, at a chosen moment."""

import sys


def interrupt_at(count, function):
    """Interrupts as the count-th Python function begins or ends. Returns how many did."""
    events = 0

    def profile(frame, event, _):
        nonlocal events
        events += event in ("call", "return")
        if events == count:
            sys.setprofile(None)
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return events
