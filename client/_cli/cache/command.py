"""`zyxc cache`: the plans in this user's cache, or on a team's server."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zyxc._cli.cache.plan_argument import StoredChoice, find_plan_id
from zyxc._cli.cache.plan_tables import Order, format_date, list_cache, list_server
from zyxc._cli.terminal import show, show_table, tell
from zyxc._plans.source import EMBEDDED, chosen_server
from zyxc.compiler.ir.errors import BadValueError
from zyxc.server.explain.formatting import format_bytes, format_count, format_time
from zyxc.server.store.digest import compiler_digest
from zyxc.server.system.home import find_home, require_home

if TYPE_CHECKING:
    from zyxc._plans.connection import Connection
    from zyxc.server.store.local import CachedPlan, LocalStore

SHORT_ID = 12

PlanArgument = Annotated[
    str,
    typer.Argument(
        metavar="PLAN",
        help="The start of a plan's id, or of its graph's hash, or the file of a graph or a plan.",
    ),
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
def list_plans(
    search: Annotated[
        str,
        typer.Option("--search", metavar="WORDS", help="Only plans with all of these, as on the dashboard."),
    ] = "",
    sort: Annotated[Order, typer.Option("--sort", help="The order of the plans.")] = Order.USED,
    server: PlaceFlag = None,
) -> None:
    """List the plans, and what each computes."""
    if _is_here(server):
        list_cache(search, sort)
        _tell_of_server("is not listed; for that, add `--server {url}`")
    else:
        with _connect(server) as connection:
            list_server(connection.plans(search), sort)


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
        store.cache.pin(id := _find_here(store, text), is_pinned)
        _tell_of_server("is unchanged; to change the team's pin, add `--server {url}`")
    else:
        with _connect(server) as connection:
            id = _find_on(connection, text)
            connection.pin(id, is_pinned)
    return id


def _find_here(store: "LocalStore", argument: str) -> str:
    has_server = chosen_server(None) not in (None, EMBEDDED)

    def is_current(plan: "CachedPlan", maker: str) -> bool:
        return plan.served_as is not None if has_server else maker == compiler_digest()

    choices = [
        StoredChoice(plan.file.id, plan.ids, str(key.target), key.numerics, is_current(plan, key.compiler))
        if (key := plan.key)
        else StoredChoice(plan.file.id, plan.ids)
        for plan in store.plans()
        if plan.key or plan.file.is_pinned  # A pin that the index has lost must still be found, to be lifted.
    ]
    try:
        return find_plan_id(argument, lambda prefix: choices, "the cache here")
    except BadValueError as error:
        advice = "; for a plan on the server in ZYXC_SERVER, add --server and its URL"
        raise BadValueError(f"{error}{advice * has_server}") from None


def _find_on(connection: "Connection", argument: str) -> str:
    def choices(prefix: str) -> list[StoredChoice]:
        return [
            StoredChoice(x["id"], (x["id"], x["hash"]), x["target"], x["numerics"], x.get("current", True))
            for x in connection.plans(prefix)
        ]

    return find_plan_id(argument, choices, connection.name)


def _facts(version: Mapping[str, Any]) -> dict[str, str]:
    report = version["report"]
    actual = report.get("actual")
    return {
        "Version": str(version["version"]),
        "Compiled": format_date(version["created"]),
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
