"""The tables of `zyxc cache list`, which say what each plan is."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from enum import StrEnum
from typing import Any, TypeAlias

from zyxc._cli.terminal import show, show_table
from zyxc.server.explain.formatting import format_bytes, format_count, format_time
from zyxc.server.store.digest import compiler_digest
from zyxc.server.system.home import find_home

Row: TypeAlias = Mapping[str, Any]
"""A plan, in the keys of a server's listing."""

SHOWN_TYPES = 2
SHOWN_OPS = 3


class Order(StrEnum):
    USED = "used"
    LABEL = "label"
    TARGET = "target"
    SIZE = "size"


_SORT_KEYS = {
    Order.USED: lambda plan: -plan["last_used"],
    Order.LABEL: lambda plan: (not plan.get("label"), (plan.get("label") or "").casefold()),
    Order.TARGET: lambda plan: plan["target"],
    Order.SIZE: lambda plan: -plan["bytes"],
}


def list_cache(search: str, order: Order) -> None:
    from zyxc.server.store.inventory.listing import PlanQuery
    from zyxc.server.store.local import LocalStore

    store, query = LocalStore(find_home()), PlanQuery(search)
    plans, rows = store.plans(), []
    for plan in plans:
        if not (key := plan.key):
            continue
        outline = plan.outline or store.outline(key)
        if query.matches(plan.ids, f"{plan.label or ''} {outline.keywords(key)}"):
            maker = _format_maker(key.compiler) + (f", as {plan.served_as:.12}" if plan.served_as else "")
            rows.append(
                {**plan.file._asdict(), **asdict(outline), "pinned": plan.file.is_pinned, "label": plan.label}
                | {"hash": key.graph, "target": str(key.target), "numerics": key.numerics}
                | {"own": {"Budget": f"{plan.budget:g} s"}, "maker": maker}
            )
    _show_plans(rows, order)
    unlisted = [plan.file for plan in plans if not plan.key]
    for file in unlisted:
        if file.is_pinned:
            show(f"Plan {file.id:.12} is pinned, and the index has lost the rest of what it knew.")
    listed = len(plans) - len(unlisted)
    show(
        f"{len(rows):,} of " * bool(query.words)
        + format_count(listed, "plan")
        + f" and {len(unlisted):,} unlisted, such as eager mode's" * bool(unlisted)
        + f", {format_bytes(sum(plan.file.bytes for plan in plans))} of {format_bytes(store.cache.max_bytes)}"
    )


def list_server(plans: list[dict[str, Any]], order: Order) -> None:
    def own(plan: Row) -> dict[str, str]:
        call = f"{format_time(plan['microseconds'])} {plan['cost']}"
        return {"Version": str(plan["version"]), "Call": call, "Uses": f"{plan['uses']:,}"}

    _show_plans([plan | {"own": own(plan)} for plan in plans], order)
    show(f"{format_count(len(plans), 'plan')}, {format_bytes(sum(plan['bytes'] for plan in plans))}")


def format_date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _show_plans(plans: Iterable[Row], order: Order) -> None:
    """Each has its place's `own` columns, and in the cache its `maker`."""
    rows = [
        {
            "Plan": plan["id"][:12],
            "Graph": plan["hash"][:12],
            "Label": plan.get("label") or "",
            "Computes": _format_outline(plan),
            "Target": plan["target"],
            "Numerics": plan["numerics"],
            **plan["own"],
            "Size": format_bytes(plan["bytes"]),
            "Used": format_date(plan["last_used"]),
            "Pinned": "yes" * plan["pinned"],
            **({"From": plan["maker"]} if "maker" in plan else {}),
        }
        for plan in sorted(plans, key=_SORT_KEYS[order])
    ]
    if rows:
        numeric = ("Budget", "Version", "Size", "Uses")
        show_table(list(rows[0]), [list(row.values()) for row in rows], numeric)


def _format_outline(plan: Row) -> str:
    """Empty if the plan cannot be read, or its server is of an earlier release."""
    if not plan.get("outputs", {}).get("count"):
        return ""
    ops = ", ".join(_counted(name, count) for name, count in list(plan["ops"].items())[:SHOWN_OPS])
    return f"{_format_arrays(plan['inputs'])} -> {_format_arrays(plan['outputs'])}{ops and f' by {ops}'}"


def _format_arrays(arrays: Row) -> str:
    shown = dict(list(arrays["types"].items())[:SHOWN_TYPES])
    rest = arrays["count"] - sum(shown.values())
    return ", ".join(map(_counted, shown, shown.values())) + f" and {rest} more" * bool(rest) or "()"


def _counted(name: str, count: int) -> str:
    return name + f" x{count}" * (count > 1)


def _format_maker(compiler: str) -> str:
    """A copy of a server's plan has that server's name in place of a compiler's digest."""
    if compiler == compiler_digest():
        return "this build"
    return "another build" if compiler.isalnum() else compiler
