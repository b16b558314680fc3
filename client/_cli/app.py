"""Puts the commands together."""

from typing import Annotated

import typer

from zyxc._cli import daemon_command, store_command
from zyxc._cli.cache import command as cache_command
from zyxc._cli.compile_command import compile_command
from zyxc._cli.doctor_command import doctor_command
from zyxc._cli.explain_command import explain_command
from zyxc._cli.export_command import export_command
from zyxc._cli.rules_command import rules_command
from zyxc._cli.run_command import run_command
from zyxc._cli.serve_command import serve_command, worker_command
from zyxc._cli.terminal import show

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command("compile")(compile_command)
app.command("run")(run_command)
app.command("explain")(explain_command)
app.command("export")(export_command)
app.command("rules")(rules_command)
app.command("serve")(serve_command)
app.command("worker")(worker_command)
app.command("doctor")(doctor_command)
app.add_typer(daemon_command.app, name="daemon")
app.add_typer(cache_command.app, name="cache")
app.add_typer(store_command.app, name="store")


def _show_version(asked: bool) -> None:
    if asked:
        from zyxc.server.system.version import __version__

        show(f"zyxc {__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def zyxc(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An optimizing tensor compiler that runs as a service."""
