"""What the commands' output has in common. Names, paths and variables are shown, never obeyed."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

# Control codes, marks that reorder a line, and a file name's bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

Progress = Callable[[str], None]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def print_json(report: Any) -> None:
    typer.echo(json.dumps(report, indent=2))


def one_line(value: object) -> str:
    """With whatever a terminal would act on spelled out, as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(value))


def printable(text: object) -> str:
    return "\n".join(map(one_line, str(text).split("\n")))


def echo(text: object, err: bool = False) -> None:
    typer.echo(printable(text), err=err)


def print_warning(message: object, *_: object) -> None:
    echo(f"warning: {message}", err=True)


class PlainConsole(Console):
    """For tables and progress. A string is only ever text: no markup, emoji or control codes."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)

    def render_str(self, text: str, **options: Any) -> Any:
        return super().render_str(printable(text), **options)


@contextmanager
def progress_line() -> Iterator[Progress]:
    """One line that changes on a terminal, and a line for each stage in a log."""
    console = PlainConsole(stderr=True)
    if not console.is_terminal:
        yield lambda stage: console.print(f"... {one_line(stage)}")
        return
    with console.status("starting", refresh_per_second=2) as status:
        yield lambda stage: status.update(Text(one_line(stage)))  # a string would be markup
