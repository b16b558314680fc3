"""`zyxc cache`: the plans in this user's cache, or on a team's server."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zyxc._cli.terminal import show, show_table, tell
from zyxc._plans.source import EMBEDDED, chosen_server
from zyxc.compiler.ir.errors import BadValueError
from zyxc.server.explain.formatting import format_bytes, format_count, format_time
from zyxc.server.store.digest import compiler_digest
from zyxc.server.system.home import find_home, require_home

if TYPE_CHECKING:
    from zyxc._plans.connection import Connection

SHORT_ID = 12

PlanArgument = Annotated[
    str, typer.Argument(metavar="PLAN", help="The start of a plan's id, or of its graph's hash.")
]
PlaceFlag = Annotated[
    str | None, typer.Option("--server", metavar="URL", help="A team's server, in place of the cache here.")
]
ServerFlag = Annotated[
    str | None, typer.Option("--server", metavar="URL", help="A team's server.  [default: ZYXC_SERVER]")
]

app = typer.Typer(
    help="Look after the plans in the cache, or on a server.", no_args_is_help=True, rich_markup_mode=None
)


@app.command("path")
def show_path() -> None:
    """Print the folder that holds the cache."""
    print(require_home(find_home()))
    _tell_of_server("keeps a store of its own")


@app.command("list")
def list_plans(server: PlaceFlag = None) -> None:
    """List the plans, the most recently used first."""
    if _is_here(server):
        _list_cache()
        _tell_of_server("is not listed; for that, add `--server {url}`")
    else:
        with _connect(server) as connection:
            _list_server(connection.plans())


@app.command("pin")
def pin(plan: PlanArgument, server: PlaceFlag = None) -> None:
    """Keep a plan from being evicted or replaced."""
    show(f"Plan {_set_pin(plan, server, True):.{SHORT_ID}} is pinned.")


@app.command("unpin")
def unpin(plan: PlanArgument, server: PlaceFlag = None) -> None:
    """Let a plan be evicted and replaced again."""
    show(f"Plan {_set_pin(plan, server, False):.{SHORT_ID}} is not pinned.")


@app.command("compare")
def compare(plan: PlanArgument, server: ServerFlag = None) -> None:
    """Show a server's plan beside its predecessor."""
    with _connect(server) as connection:
        versions = connection.versions(_find_on(connection, plan))
    columns = [_facts(version) for version in versions]
    rows = [(name, *(facts[name] for facts in columns)) for name in next(iter(columns), ())]
    show_table(("", "Present", "Predecessor")[: len(columns) + 1], rows)
    show()
    if len(versions) < 2:
        show("It has no predecessor.")
    else:
        _show_changed_kernels(versions[0]["report"], versions[1]["report"])


@app.command("rollback")
def roll_back(plan: PlanArgument, server: ServerFlag = None) -> None:
    """Make a server give out a plan's predecessor again. Running programs keep the plan that they have."""
    with _connect(server) as connection:
        id = _find_on(connection, plan)
        connection.roll_back(id)
    show(f"Plan {id:.{SHORT_ID}} is rolled back to its predecessor, on {connection.name}.")


@app.command("clear")
def clear() -> None:
    """Remove every plan, pin and kernel timing from the cache here."""
    from zyxc.server.store.local import LocalStore

    show(f"Removed {format_count(LocalStore(require_home(find_home())).clear(), 'plan')} and all timings.")
    _tell_of_server("keeps all its plans")


def _is_here(server: str | None) -> bool:
    """ZYXC_SERVER does not count, so that a command changes a whole team's plans only when told to."""
    return server in (None, EMBEDDED)


def _tell_of_server(what: str) -> None:
    """For a command that has dealt with the cache here, while its user may think of the team's plans."""
    if (url := chosen_server(None)) not in (None, EMBEDDED):
        shown = "$ZYXC_SERVER" if "@" in url else url  # It may hold a password.
        tell(f"note: this is only the local cache. The server in ZYXC_SERVER {what.format(url=shown)}")


def _connect(server: str | None) -> "Connection":
    from zyxc._plans.connection import Connection

    url = chosen_server(server)
    if url is None or url == EMBEDDED:
        raise BadValueError("only a team's server keeps a plan's predecessor: give --server URL")
    return Connection.to_url(url)


def _set_pin(text: str, server: str | None, is_pinned: bool) -> str:
    if _is_here(server):
        from zyxc.server.store.local import LocalStore

        store = LocalStore(find_home())
        # A pin that the index has lost must still be found, to be lifted.
        graphs = {
            file.id: key.graph if key else "" for file, key, _ in store.plans() if key or file.is_pinned
        }
        try:
            id = _find(text, graphs, "the cache here")
        except BadValueError as error:
            advice = "; for a plan on the server in ZYXC_SERVER, add --server and its URL"
            raise BadValueError(f"{error}{advice * (chosen_server(None) not in (None, EMBEDDED))}") from None
        store.cache.pin(id, is_pinned)
        _tell_of_server("is unchanged; to change the team's pin, add `--server {url}`")
    else:
        with _connect(server) as connection:
            id = _find_on(connection, text)
            connection.pin(id, is_pinned)
    return id


def _find_on(connection: "Connection", text: str) -> str:
    return _find(text, {plan["id"]: plan["hash"] for plan in connection.plans()}, connection.name)


def _find(text: str, graphs: Mapping[str, str], place: str) -> str:
    """The id of the one plan that `text` names. `graphs` has each plan's graph hash, by id."""
    ids = [id for id, graph in graphs.items() if text and (id.startswith(text) or graph.startswith(text))]
    if not ids:
        raise BadValueError(f"{place} has no plan whose id or graph hash starts with {text!r}")
    if len(ids) > 1:
        raise BadValueError(f"{place} has {len(ids)} plans that {text!r} could name: give one's id")
    return ids[0]


def _list_cache() -> None:
    from zyxc.server.store.local import LocalStore

    store = LocalStore(find_home())
    plans = store.plans()
    rows = [
        (
            file.id[:SHORT_ID],
            key.graph[:SHORT_ID],
            str(key.target),
            key.numerics,
            f"{budget:g} s",
            format_bytes(file.bytes),
            _format_date(file.last_used),
            "yes" * file.is_pinned,
            _format_maker(key.compiler),
        )
        for file, key, budget in plans
        if key
    ]
    if rows:
        columns = ("Plan", "Graph", "Target", "Numerics", "Budget", "Size", "Used", "Pinned", "From")
        show_table(columns, rows, numeric=("Budget", "Size"))
    for file, key, _ in plans:
        if file.is_pinned and not key:
            show(f"Plan {file.id:.{SHORT_ID}} is pinned, and the index has lost the rest of what it knew.")
    unlisted = f" and {len(plans) - len(rows):,} unlisted, such as eager mode's" * (len(plans) > len(rows))
    total = format_bytes(sum(plan.file.bytes for plan in plans))
    show(f"{format_count(len(rows), 'plan')}{unlisted}, {total} of {format_bytes(store.cache.max_bytes)}")


def _list_server(plans: list[dict[str, Any]]) -> None:
    rows = [
        (
            plan["id"][:SHORT_ID],
            plan["hash"][:SHORT_ID],
            plan["target"],
            plan["numerics"],
            str(plan["version"]),
            f"{format_time(plan['microseconds'])} {plan['cost']}",
            format_bytes(plan["bytes"]),
            f"{plan['uses']:,}",
            _format_date(plan["last_used"]),
            "yes" * plan["pinned"],
        )
        for plan in plans
    ]
    if rows:
        columns = ("Plan", "Graph", "Target", "Numerics", "Version", "Call", "Size", "Uses", "Used", "Pinned")
        show_table(columns, rows, numeric=("Version", "Size", "Uses"))
    show(f"{format_count(len(plans), 'plan')}, {format_bytes(sum(plan['bytes'] for plan in plans))}")


def _facts(version: Mapping[str, Any]) -> dict[str, str]:
    report = version["report"]
    actual = report.get("actual")
    return {
        "Version": str(version["version"]),
        "Compiled": _format_date(version["created"]),
        "Budget": f"{report['budget']:g} s",
        "Kernels": f"{len(report['kernels']):,}",
        "Their sum": f"{format_time(version['microseconds'])} {version['cost']}",
        "Whole call": format_time(actual["microseconds"]) if actual else "not timed",
        "Intermediates": format_bytes(report["arena_bytes"]),
        "Digest": version["digest"][:SHORT_ID],
    }


def _show_changed_kernels(present: Mapping[str, Any], predecessor: Mapping[str, Any]) -> None:
    new, old = _launches(present["kernels"]), _launches(predecessor["kernels"])
    rows = [(str(new[each]), str(old[each]), *each) for each in new | old if new[each] != old[each]]
    if rows:
        show("Launches that differ:")
        show_table(("Present", "Predecessor", "Device", "Kind", "Schedule", "Ops"), rows)
    else:
        show("A call of either launches the same ops on the same schedules.")


def _launches(kernels: Iterable[Mapping[str, Any]]) -> Counter[tuple[str, ...]]:
    return Counter((k["device"], k["kind"], str(k["schedule"]), " ".join(k["ops"])) for k in kernels)


def _format_maker(compiler: str) -> str:
    """A copy of a server's plan has that server's name in place of a compiler's digest."""
    if compiler == compiler_digest():
        return "this build"
    return "another build" if compiler.isalnum() else compiler


def _format_date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
