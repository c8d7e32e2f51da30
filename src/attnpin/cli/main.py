"""The `attnpin` command. Exit status: 0 fine, 1 a check failed, 2 bad usage or input."""

import sys
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import typer

from attnpin.cli.bench import bench
from attnpin.cli.compare import compare
from attnpin.cli.doctor import doctor
from attnpin.cli.env import env
from attnpin.cli.explain import explain
from attnpin.cli.lock import lock
from attnpin.cli.output import echo, print_warning
from attnpin.cli.parity import parity
from attnpin.cli.tune import tune
from attnpin.records.errors import BackendError, InvarianceError

COMMANDS = (parity, compare, doctor, explain, env, lock, bench, tune)
_MISTAKES = (ValueError, TypeError, OSError, ImportError, BackendError)

app = typer.Typer(
    help="One attention call for PyTorch: explained, pinned, and bit-identical in training and "
    "inference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _without_tracebacks(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(*arguments: Any, **options: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = print_warning  # type: ignore[assignment]
                command(*arguments, **options)
        except BrokenPipeError:
            raise  # as in `attnpin doctor | head`; Typer ends quietly
        except (*_MISTAKES, InvarianceError) as error:
            echo(f"error: {error}", err=True)
            raise typer.Exit(1 if isinstance(error, InvarianceError) else 2) from None

    return guarded


for _command in COMMANDS:
    app.command()(_without_tracebacks(_command))


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # as stderr does
    app(prog_name="attnpin")
