"""The verbs on what a project keeps between runs: `secret` and `state`."""

import os
import sys
from typing import Annotated

import typer

from tapwell.cli.common import AsJson, TableName, Vars, Yes, confirm, opened_project, parse_vars
from tapwell.core.errors import DefinitionError

secret = typer.Typer(help="Keep secrets in the project's encrypted vault.", no_args_is_help=True)
state = typer.Typer(help="Show or change how far a table has been read.", no_args_is_help=True)

_NAME = typer.Argument(metavar="NAME", help="As in `{{ secret.NAME }}`.")


@secret.command("set")
def set_secret(context: typer.Context, name: Annotated[str, _NAME]) -> None:
    """Store a secret, read from a prompt or from stdin."""
    from getpass import getpass

    from tapwell.cli.reports import tell
    from tapwell.core.secrets import secret_variable
    from tapwell.project.secrets import MAX_SECRET_BYTES

    with opened_project(context, as_json=False) as project:
        if sys.stdin.isatty():
            value = getpass(f"The value of {name}: ")
        else:
            value = sys.stdin.buffer.read(MAX_SECRET_BYTES + 3).decode("utf-8-sig", "surrogateescape")
        project.secrets.set(name, value.rstrip("\r\n"))
    is_hidden = os.environ.get(secret_variable(name))
    tell(f"Stored `{name}`." + (f" The variable {secret_variable(name)} is set, and comes first." if is_hidden else ""))


@secret.command("list")
def list_secrets(context: typer.Context, as_json: AsJson = False) -> None:
    """List the names of the stored secrets."""
    from tapwell.cli.reports import print_json

    with opened_project(context, as_json=as_json) as project:
        names = project.secrets.names()
    if as_json:
        print_json([{"name": name} for name in names])
    else:
        print("".join(f"{name}\n" for name in names), end="")


@secret.command("remove")
def remove_secret(
    context: typer.Context,
    name: Annotated[str | None, _NAME] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every secret and kept token.")] = False,
    yes: Yes = False,
) -> None:
    """Remove a secret."""
    with opened_project(context, as_json=False) as project:
        if everything == bool(name):
            raise DefinitionError("value-invalid", "It is not clear what to remove.", "Give a NAME, or `--all`.")
        confirm(f"Remove {name or 'every secret and token'} for good?", is_answered=yes)
        if name:
            project.secrets.remove(name)
        else:
            project.secrets.clear()


@state.command("show")
def show_state(context: typer.Context, table: TableName, as_json: AsJson = False) -> None:
    """Show a table's watermark and periods."""
    from tapwell.cli import reports

    with opened_project(context, as_json=as_json) as project:
        reports.show_state(project.state(table), as_json=as_json)


@state.command("set")
def set_state(
    context: typer.Context,
    table: TableName,
    watermark: Annotated[str, typer.Argument(metavar="WATERMARK", help="A time, or an integer.")],
    item: Annotated[str | None, typer.Option(help="One item of `for_each`. Left out: all of them.")] = None,
    var: Vars = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Set the watermark that the next run reads from."""
    from tapwell.cli import reports

    with opened_project(context, as_json=as_json) as project:
        confirm(f"The next run of {table} reads nothing older than {watermark}. Go on?", is_answered=yes)
        reports.show_state(project.set_state(table, watermark, item=item, vars=parse_vars(var)), as_json=as_json)


@state.command("reset")
def reset_state(context: typer.Context, table: TableName, yes: Yes = False, as_json: AsJson = False) -> None:
    """Make the next run read from the start. The rows stay."""
    from tapwell.cli import reports

    with opened_project(context, as_json=as_json) as project:
        confirm(f"The next run of {table} reads everything again. Go on?", is_answered=yes)
        reports.show_state(project.reset_state(table), as_json=as_json)
