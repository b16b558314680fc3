"""`zyxc store`: the store of a team's server, reached through its database."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from zyxc._cli.terminal import show, tell
from zyxc.compiler.ir.errors import BadValueError
from zyxc.server.explain.formatting import format_count

if TYPE_CHECKING:
    from zyxc.server.store.sql import SqlEngine

PLACE = "A postgresql:// URL, a server's ZYXC_HOME, or a store's SQLite file."

app = typer.Typer(help="Look after a server's store.", no_args_is_help=True, rich_markup_mode=None)


@app.command("copy")
def copy(
    source: Annotated[str, typer.Argument(metavar="FROM", help=PLACE)],
    target: Annotated[str, typer.Argument(metavar="TO", help=PLACE)],
) -> None:
    """Copy one store's plans, versions, pins and timings into another. It is safe to repeat."""
    from zyxc.server.store.copy import copy_store

    with closing(_open(source, is_source=True)) as origin, closing(_open(target, is_source=False)) as goal:
        copied = copy_store(origin, goal)
    for id in copied.disputed:
        tell(f"warning: plan {id:.12} is pinned in FROM, but TO keeps the other code that it has for it")
    for id in copied.damaged:
        tell(f"warning: a version of plan {id:.12} is damaged, and was left out")
    show(
        f"Copied {format_count(copied.plans, 'plan')}, {format_count(copied.pins, 'pin')} and"
        f" {format_count(copied.timings, 'timing')}. Plans that were new or better there: {copied.changed:,}."
    )


def _open(place: str, *, is_source: bool) -> "SqlEngine":
    if "://" in place:
        from zyxc.server.fleet.postgres_engine import PostgresEngine

        return PostgresEngine(place)
    from zyxc.server.store.sqlite_engine import SqliteEngine, store_path

    path = Path(place).expanduser()
    if (path / store_path(path).name).is_file():  # It is the folder `store` itself.
        path /= store_path(path).name
    # A mistyped name must not become a new store. It is not shown, since it may be a URL with a password.
    if not (place and path.exists()):
        raise BadValueError(
            f"{'FROM' if is_source else 'TO'} is neither a postgresql:// URL nor a folder or file that exists"
        )
    if is_source and not (path.is_file() or store_path(path).is_file()):
        raise BadValueError(f"{path} holds no store: there is no {store_path(path)}")
    return SqliteEngine(path, is_read_only=is_source)
