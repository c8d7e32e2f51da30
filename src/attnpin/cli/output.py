"""What the commands' output has in common."""

import json
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def print_json(report: Any) -> None:
    typer.echo(json.dumps(report, indent=2))


def print_warning(message: object, *_: object) -> None:
    typer.echo(f"warning: {message}", err=True)
