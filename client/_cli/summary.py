"""Shows the report of a compile to a person."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from zyxc._cli.terminal import show, show_table
from zyxc.compiler.plan import SizeRange
from zyxc.server.explain.formatting import (
    PRODUCT_COLUMNS,
    format_bytes,
    format_count,
    format_error,
    format_sizes,
    format_time,
    format_transfers,
    product_rows,
)
from zyxc.server.jobs.hardware import BUSY
from zyxc.server.store.cache_miss import MISS_REASONS

MAX_ROWS = 20
MAX_NAMES = 6


def show_summary(report: Mapping[str, Any], sizes: Mapping[str, SizeRange]) -> None:
    kernels, saturation = report["kernels"], report["saturation"]
    rules = [f"{name} x{count}" for name, count in Counter(report["rules"]).most_common() if count]
    facts = {
        **({"Plan": report["plan"][:12]} if "plan" in report else {}),
        "Graph": report["hash"][:12],
        "Target": f"{report['target']}, {report['numerics']} numerics",
        "Cache": _cache_fact(report),
        "Search": f"{format_count(saturation['iterations'], 'iteration')},"
        f" {format_count(saturation['nodes'], 'e-node')}, stop: {saturation['stop']}",
        "Rules": _abridge(rules) or "none matched",
        "Call": f"{format_count(len(kernels), 'kernel')}, {format_time(report['microseconds'])},"
        f" {format_bytes(report['arena_bytes'])} of intermediates",
    }
    if held_back := saturation.get("held_back"):
        facts["Search"] += f" (held back: {_abridge(held_back)})"
    if busy := report.get(BUSY):
        facts["Load"] = (
            f"the machine was busy during {busy['disturbed']} of {busy['timings']} timings, which are not kept"
        )
    if sizes:
        facts["Sizes"] = format_sizes(sizes)
    if report["prepare"]:
        facts["Bind"] = f"{format_count(len(report['prepare']), 'kernel')}, once for each set of weights"
    stages = {"call": "in each call", "prepare": "at bind"}
    moves = [
        f"{text} {when}"
        for stage, when in stages.items()
        if (text := format_transfers(report["transfers"], stage))
    ]
    if moves:
        facts["Moves"] = "; ".join(moves)
    if failures := report.get("check_failures"):
        facts["Checks"] = (
            f"{format_count(len(failures), 'variant')} failed, and will not run: see zyxc explain"
        )
    if precision := report.get("precision"):
        facts["Error"] = format_error(precision)
    for label, fact in facts.items():
        show(f"{label:<8}{fact}")
    show_precisions(precision)
    if kernels:
        show()
        _show_kernels(kernels, with_devices="link" in report)


def _cache_fact(report: Mapping[str, Any]) -> str:
    if "cache" not in report:  # The file of a plan that no request has answered with, such as one in a store.
        return "not asked"
    reason = MISS_REASONS.get(report.get("miss_reason", ""))
    return f"{report['cache']}{f' ({reason})' if reason else ''}, {report['seconds']:.2f} s"


def show_precisions(precision: Mapping[str, Any] | None) -> None:
    """A table of the products under a tolerance, if there are any."""
    if not (ops := precision and precision["ops"]):
        return
    show()
    show_table(PRODUCT_COLUMNS, product_rows(ops)[:MAX_ROWS], numeric=PRODUCT_COLUMNS[3:])
    if len(ops) > MAX_ROWS:
        show(f"and {len(ops) - MAX_ROWS} more; --json lists every one")


def _show_kernels(launches: list[dict[str, Any]], *, with_devices: bool) -> None:
    """One row for each distinct kernel, the dearest first."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for launch in launches:
        groups.setdefault(launch["name"], []).append(launch)
    totals = {name: sum(launch["microseconds"] for launch in group) for name, group in groups.items()}
    rows = []
    for name in sorted(groups, key=lambda name: -totals[name])[:MAX_ROWS]:
        first = groups[name][0]
        ops = "the accuracy guard" if first.get("guard") else _abridge(list(dict.fromkeys(first["ops"])))
        device = [first["device"]] * with_devices
        rows.append((name, *device, str(len(groups[name])), format_time(totals[name]), first["cost"], ops))
    columns = ("Kernel", *["Device"] * with_devices, "Runs", "Time", "Cost", "Computes")
    show_table(columns, rows, numeric=("Runs", "Time"))
    if len(groups) > MAX_ROWS:
        show(f"and {len(groups) - MAX_ROWS} more; --json lists every one")


def _abridge(names: list[str]) -> str:
    rest = f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else ""
    return ", ".join(names[:MAX_NAMES]) + rest
