"""The results as Markdown, which also reads well in a terminal."""

from typing import Any

from running import Result


def qualified(results: list[Result]) -> bool:
    """Speed targets are an H100's, so missing one is reported but fails no card."""
    return all(result.status == "passed" for result in results)


def table(results: list[Result]) -> str:
    details = {result.name: result.details for result in results}
    versions = details.get("machine", {}).get("versions", {})
    steps = [(r.name, r.status, f"{r.seconds:.0f}", r.summary[:100]) for r in results]
    speeds = [_speed(row) for row in details.get("speed", {}).get("benchmarks", [])]
    parts = [
        ", ".join(f"{name} {version}" for name, version in versions.items()),
        _markdown(("Step", "Status", "Seconds", "Summary"), steps),
        _markdown(("Benchmark", "Ours, ms", "Fastest peer, ms", "Speed", "H100 target"), speeds),
        "This card is qualified." if qualified(results) else "This card is NOT qualified.",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _speed(row: dict[str, Any]) -> tuple[str, ...]:
    if "error" in row:
        return row["name"], "", "", row["error"][:60], ""
    ours, peer = row["milliseconds"]["attnpin"], row["milliseconds"][row["peer"]]
    target = f"{row['target']} ({'met' if row['met'] else 'missed'})" if row["target"] else ""
    return row["name"], f"{ours:.3f}", f"{peer:.3f} ({row['peer']})", f"{row['speed']:.2f}", target


def _markdown(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, tuple("-" * width for width in widths), *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
