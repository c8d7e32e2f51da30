"""Rewrite the generated tables in the docs from the backends' limits.

With --check, change nothing and exit 1 if a page is out of date.
"""

import argparse
import re
import sys
from pathlib import Path

import torch

from attnpin.backends.registry import BACKENDS, order
from attnpin.records.device import Device
from attnpin.records.request import Request

PAGES = [Path(__file__).parents[1] / "docs" / name for name in ("backends.md", "backend-limits.md")]
CPU, HOPPER, AMPERE = Device("cpu"), *(Device("cuda", "", (n, 0), 91900) for n in (9, 8))
FEATURES = ("window", "softcap", "sinks", "alibi", "mask", "bias", "dropout", "lse")
DEVICE_WORDS = {"cpu": "CPU", "cuda": "GPU"}


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def request(device, *flags):
    return Request(device, torch.bfloat16, 64, 64, **dict.fromkeys(flags, True))


def devices(backend):
    return [device for device in (CPU, HOPPER) if not backend.objections(request(device))]


def overview():
    def row(backend):
        return (
            f"`{backend.name}`",
            backend.summary,
            backend.invariance.replace("probed", "by self-test"),
        )

    return table(("Backend", "Kernel", "Invariant"), map(row, BACKENDS.values()))


def features():
    def cell(backend, device, *flags):
        if not backend.objections(request(device, "training", *flags)):
            return "yes"
        return "no" if backend.objections(request(device, *flags)) else "inference"

    columns = (*FEATURES, "deterministic")
    rows = [
        (
            f"`{backend.name}`",
            DEVICE_WORDS[device.type],
            *(cell(backend, device, column) for column in columns),
        )
        for backend in BACKENDS.values()
        for device in devices(backend)
    ]
    return table(("Backend", "Device", *columns), rows)


def orders():
    situations = {
        "CPU": request(CPU),
        "GPU, compute capability 9 to 11": request(HOPPER),
        "Any other GPU": request(AMPERE),
        "GPU, invariant policy": request(HOPPER, "invariant"),
    }

    def fits(backend, asked):
        never = asked.invariant and backend.invariance == "never"
        return not never and not backend.objections(asked)

    rows = (
        (words, ", ".join(f"`{n}`" for n in order(asked) if fits(BACKENDS[n], asked)))
        for words, asked in situations.items()
    )
    return table(("Where", "Order"), rows)


def limits():
    sections = (
        f"### `{backend.name}`\n\n"
        + table(("Limit", "Why"), ((limit.rule, limit.why) for limit in backend.limits))
        for backend in BACKENDS.values()
        if backend.limits
    )
    return "\n\n".join(sections)


def regenerated(text):
    makers = {maker.__name__: maker for maker in (overview, features, orders, limits)}
    return re.sub(
        r"(<!-- generated: (\w+) -->).*?(<!-- end -->)",
        lambda part: f"{part[1]}\n\n{makers[part[2]]()}\n\n{part[3]}",
        text,
        flags=re.DOTALL,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    checking = parser.parse_args().check
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        if not checking:
            page.write_text(regenerated(text), encoding="utf-8")
        elif regenerated(text) != text:
            sys.exit(f"docs/{page.name} is out of date. Run: python scripts/backend_table.py")


if __name__ == "__main__":
    main()
