"""`attnpin env`."""

from typing import Annotated

import typer

from attnpin.cli.output import Json, print_json, print_warning
from attnpin.integrations.megatron import launch_settings


def env(
    backend: Annotated[
        str, typer.Option(help="flash, flash2, flash3, flash4, fused, unfused, local or auto.")
    ] = "auto",
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="The same bits on every run.")
    ] = False,
    invariant: Annotated[
        bool, typer.Option("--invariant", help="Megatron's batch-invariant mode too.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print the variables and flags that make TransformerEngine and Megatron run one backend."""
    settings = launch_settings(backend, deterministic=deterministic, invariant=invariant)
    if as_json:
        print_json(settings._asdict())
        return
    for name, value in settings.variables.items():
        typer.echo(f"export {name}={value}")
    typer.echo(f"# Megatron flags: {' '.join(settings.flags)}")
    for warning in settings.warnings:
        print_warning(warning)
