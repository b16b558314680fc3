"""`zyxc cache`."""

import time

import typer

from zyxc._cli.terminal import show, show_table
from zyxc.server.explain.spelling import spell_bytes, spell_count
from zyxc.server.digest import compiler_digest
from zyxc.server.home import find_home

app = typer.Typer(help="Inspect or empty the plan cache.", no_args_is_help=True, rich_markup_mode=None)


@app.command("path")
def show_path() -> None:
    """Print the folder that holds the cache."""
    print(find_home())


@app.command("list")
def list_plans() -> None:
    """List the cached plans, newest first."""
    from zyxc.server.store import Store

    entries = Store(find_home()).entries()
    rows = [
        (
            key.graph[:12],
            str(key.target),
            key.numerics,
            f"{budget:g} s",
            spell_bytes(size),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(created)),
            "this" if key.compiler == compiler_digest() else "other",
        )
        for key, budget, size, created in entries
    ]
    if rows:
        columns = ("Graph", "Target", "Numerics", "Budget", "Size", "Compiled", "Build")
        show_table(columns, rows, numeric=("Budget", "Size"))
    show(f"{spell_count(len(entries), 'plan')}, {spell_bytes(sum(entry.bytes for entry in entries))}")


@app.command("clear")
def clear() -> None:
    """Remove every cached plan and kernel timing."""
    from zyxc.server.store import Store

    show(f"Removed {spell_count(Store(find_home()).clear(), 'plan')} and all timings.")
