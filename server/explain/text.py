"""Puts an explanation into words, the same for the terminal and for the page."""

from zyxc.compiler.report.program import Json
from zyxc.server.explain.explanation import Explanation, KernelExplanation, Neighbour
from zyxc.server.explain.formatting import (
    abridged,
    format_amount,
    format_bytes,
    format_count,
    format_error,
    format_sizes,
    format_time,
    format_transfers,
)
from zyxc.server.store.cache_miss import MISS_REASONS

COLUMNS = ("Kernel", "Runs", "Each", "Of call", "FLOPs", "Bytes", "Roofline", "Cost", "Check")
NUMERIC_COLUMNS = COLUMNS[1:7]
MOST_NEIGHBOURS = 6
MOST_TRANSFERS = 12

_REFUSALS = {
    "rule": "no fusion rule allows that edge",
    "loops": "their loops do not agree",
    "readers": "its result has several readers",
    "slower": "the fused kernel is slower",
    "no gain": "the fused kernel did not win by enough",
    "pruned": "the fused kernel is too large, or was estimated slower than those the search kept",
    "pins": "they are not pinned alike",
    "devices": "they run on different devices",
    "lead": "the kernels were fused for the other device",
}
_LOSSES = {
    "noise": "its lead is within the noise of the timings",
    "race": "timed in turns with the chosen kernels, together with those that it needs, it did not win twice",
    "unconfirmed": "its lead was not confirmed by timing the two in turns",
    "budget": "the budget ended before it could be timed",
    "guard": "it regroups arithmetic, and the accuracy guard would cost more than it saves",
    "slight": "it was not expected to save enough of a call to be worth timing",
    "search": "nothing was timed, and extraction's local search found no move to it that lowers the whole plan's cost",
    None: "of something that the release which made this plan did not record",
}
_PLACEMENTS = {
    "pinned": "it is pinned there",
    "unsupported": "the other device has no code for it",
    "memory": "the GPU has no room for it",
    "faster": "it is faster there",
    "transfers": "transfers would cost more than the other device saves",
}
_BOUNDS = {"arithmetic": "peak arithmetic", "cache": "cache bandwidth", "memory": "memory bandwidth"}


def plan_facts(explanation: Explanation) -> list[tuple[str, str]]:
    facts = [
        ("Graph", explanation.hash[:12]),
        ("Target", f"{explanation.target}, {explanation.numerics} numerics, budget {explanation.budget:g} s"),
    ]
    if explanation.sizes:
        facts.append(("Sizes", format_sizes(explanation.sizes)))
    if explanation.cache:
        reason = MISS_REASONS.get(explanation.miss_reason or "")
        facts.append(
            ("Cache", f"miss, on {explanation.miss_reason}: {reason}" if reason else explanation.cache)
        )
    facts += [
        ("Predicted", _predicted(explanation)),
        ("Actual", _actual(explanation)),
        ("Roofline", _roofline(explanation.roofline)),
    ]
    if explanation.precision:
        facts.append(("Error", format_error(explanation.precision)))
    if explanation.link:
        facts += [("Devices", _devices(explanation)), ("Link", _link(explanation.link))]
    facts += [("Transfers", text) for text in _transfers(explanation)]
    if explanation.contest:
        facts.append(("Contest", _contest(explanation.contest)))
    return facts + [("Rejected", "{kernel}: {fault}".format_map(each)) for each in explanation.check_failures]


def kernel_row(kernel: KernelExplanation, explanation: Explanation) -> tuple[str, ...]:
    """The cells under `COLUMNS`."""
    is_called = kernel.stage == "call" and explanation.predicted_microseconds
    return (
        kernel.name,
        f"{kernel.launches:,}",
        format_time(kernel.microseconds),
        f"{kernel.total_microseconds / explanation.predicted_microseconds:.0%}" if is_called else "at bind",
        format_amount(kernel.flops),
        format_bytes(kernel.bytes),
        "-" if kernel.share is None else f"{kernel.share:.0%}",
        kernel.cost,
        kernel.check,
    )


def kernel_facts(kernel: KernelExplanation, most_nodes: int) -> list[tuple[str, str]]:
    """A label may have several lines."""
    facts = [("Ops", ", ".join(dict.fromkeys(kernel.ops)))]
    facts += [("Nodes", node) for node in abridged(kernel.nodes, most_nodes)]
    facts += [("Toward", node) for node in abridged(kernel.serves, most_nodes)]
    facts += [("Device", _placement(kernel.device, each)) for each in kernel.placement]
    facts.append(("Schedule", kernel.schedule))
    if kernel.bound:
        facts.append(("Roofline", f"{kernel.share:.0%} of {_BOUNDS[kernel.bound]}"))
    if kernel.stage == "call":
        facts += [("Runner-up", text) for text in map(_runner_up, kernel.runners_up)] or [
            ("Runner-up", "none: no other fusion was compared, and no other schedule was timed")
        ]
    neighbours = abridged([_neighbour(each) for each in kernel.not_fused], MOST_NEIGHBOURS)
    return facts + [("Not fused", text) for text in neighbours]


def _predicted(explanation: Explanation) -> str:
    estimated = sum(k.launches for k in explanation.kernels if k.stage == "call" and k.cost != "measured")
    basis = "all timed" if not estimated else f"{estimated:,} estimated by the model, not timed"
    launches = format_count(sum(k.launches for k in explanation.kernels if k.stage == "call"), "kernel")
    moves = sum(transfer["stage"] == "call" for transfer in explanation.transfers)
    transfers = f" and {format_count(moves, 'transfer')}" * bool(moves)
    return f"{format_time(explanation.predicted_microseconds)}, the sum over {launches} ({basis}){transfers}"


def _devices(explanation: Explanation) -> str:
    on_gpu = sum(k.launches for k in explanation.kernels if k.stage == "call" and k.device == "cuda")
    on_cpu = format_count(len(explanation.launches) - on_gpu, "kernel")
    return f"{on_cpu} on cpu and {on_gpu:,} on cuda, fused for {explanation.fused_for}"


def _link(link: Json) -> str:
    ways = (
        f"{format_time(way['latency'])} and {way['bandwidth'] / 1e3:.3g} GB/s to {to}"
        for to, way in link["to"].items()
    )
    return f"{', '.join(ways)}, {link['cost']}"


def _transfers(explanation: Explanation) -> list[str]:
    """Those of a call one by one, and those of the prepare stage together."""

    def in_call(transfer: Json) -> str:
        following = explanation.launches[transfer["before"] :][:1]
        when = f"before {following[0].kernel}" if following else "at the end"
        size, time = format_bytes(transfer["bytes"]), format_time(transfer["microseconds"])
        return f"{size} to {transfer['to']}, about {time}, {when}"

    lines = abridged(
        [in_call(each) for each in explanation.transfers if each["stage"] == "call"], MOST_TRANSFERS
    )
    once = format_transfers(explanation.transfers, "prepare")
    return [*lines, f"{once}, once at bind"] if once else lines


def _placement(device: str, decision: Json) -> str:
    costs = (
        f"{format_time(each['microseconds'])} on {name}, {each['cost']}"
        for name, each in decision["costs"].items()
    )
    return f"{device}, as {_PLACEMENTS[decision['reason']]}: {'; '.join(costs)}"


def _actual(explanation: Explanation) -> str:
    if explanation.actual is None:
        is_timed = explanation.roofline or any(kernel.cost == "measured" for kernel in explanation.kernels)
        cause = "it did not fit the budget or could not be run" if is_timed else "nothing was timed"
        return f"not measured: {cause}"
    actual = explanation.actual["microseconds"]
    ratio = (
        f", {actual / explanation.predicted_microseconds:.2f}x predicted"
        if explanation.predicted_microseconds
        else ""
    )
    return f"{format_time(actual)} for a whole call, spread {explanation.actual['spread']:.0%}{ratio}"


def _roofline(roofline: Json | None) -> str:
    if roofline is None:
        return (
            "not measured: that needs a budget above 0, on the target's own hardware, and is for a CPU only"
        )
    flops, cache, memory = (roofline[key] / 1e3 for key in ("flops", "cache_bandwidth", "memory_bandwidth"))
    return f"{flops:.0f} GFLOP/s, {cache:.0f} GB/s from cache, {memory:.0f} GB/s from memory"


def _contest(contest: Json) -> str:
    old = f"the plan from budget {contest['old_budget']:g} s"
    if "new" not in contest:
        return f"{old} stays, since it could not be raced against the new one"
    outcome = (
        "was replaced" if contest["winner"] == "new" else "stays, as it did not lose by more than the noise"
    )
    return f"{old} {outcome}: {format_time(contest['old'])} against {format_time(contest['new'])} for the new one"


def _times(alternative: Json) -> str:
    theirs, ours = format_time(alternative["microseconds"]), format_time(alternative["against"])
    return f"{theirs} against {ours}, {alternative['cost']}"


def _loss(alternative: Json) -> str:
    is_faster: bool = alternative["microseconds"] < alternative["against"]
    return f". It lost because {_LOSSES[alternative.get('reason')]}" * is_faster


def _runner_up(alternative: Json) -> str:
    kernels = (f"[{', '.join(dict.fromkeys(ops))}]" for ops in alternative.get("kernels", ()))
    return (
        f"{_times(alternative)}: {alternative.get('schedule') or ' then '.join(kernels)}{_loss(alternative)}"
    )


def _neighbour(neighbour: Neighbour) -> str:
    times = f" ({_times(neighbour.fused)}){_loss(neighbour.fused)}" if neighbour.fused else ""
    return f"{neighbour.kernel}: {_REFUSALS[neighbour.reason]}{times}"
