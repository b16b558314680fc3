"""Says in a few lines how much faster a plan is than its graph as written, and why."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import zyxc.rules as rules
from zyxc.server.explain.explanation import Explanation, RuleUse
from zyxc.server.explain.formatting import format_amount, format_bytes, format_count, format_time
from zyxc.server.explain.listing import Line, LineKind, depends_on_data, executed, totals, walk

MOST_OPS = 6
NOTABLE_SPREAD = 0.1

_PLANS = {"unfused": "As written, unfused", "fused": "Fused, with no search", "chosen": "As chosen"}
_KINDS = {
    "user": "your own rule",
    "exact": "bit for bit",
    "reordering": "reorders a sum",
    "regrouping": "regroups, under a guard",
    "rounding": "rounds",
}


class Headline(NamedTuple):
    claim: str
    basis: str


class Bar(NamedTuple):
    label: str
    value: float
    text: str


class Comparison(NamedTuple):
    """A quantity of one call, as written and as chosen."""

    label: str
    before: str
    after: str
    factor: str


def headline(explanation: Explanation) -> Headline:
    if (gain := explanation.gain) is None:
        return Headline(
            "Gain unknown", "nothing was timed, and the graph alone does not tell how long a call takes"
        )
    is_measured, ratio = gain.cost == "measured", max(gain.speedup, 1 / gain.speedup)
    if gain.is_within_noise or (not is_measured and round(ratio, 1) == 1):
        claim = "About as fast as written"
    else:
        factor = _factor(ratio) if is_measured else f"An estimated {_factor(ratio, decimals=1)}"
        claim = f"{factor} as {'fast' if gain.speedup > 1 else 'slow'} as written"
    if not is_measured:
        return Headline(claim, "from FLOPs, bytes and launches: the graph as written was not timed")
    noise = ": the difference is within the noise" * gain.is_within_noise
    spread = f", whose times varied by {gain.spread:.0%}" * (gain.spread > NOTABLE_SPREAD)
    return Headline(claim, f"measured on made-up inputs, in whole calls{spread}{noise}")


def timed_plans(explanation: Explanation) -> list[Bar]:
    times = explanation.gain.microseconds if explanation.gain else {}
    return [Bar(_PLANS[name], time, format_time(time)) for name, time in times.items()]


def changes(explanation: Explanation) -> list[Comparison]:
    """The guard's work is counted, but not its kernels."""
    before, after = totals(explanation.written), totals(explanation.chosen)
    after = after._replace(steps=after.steps - _guard_launches(explanation))
    return [
        Comparison(
            "FLOPs",
            format_amount(before.flops),
            format_amount(after.flops),
            _change(before.flops, after.flops),
        ),
        Comparison(
            "Bytes moved",
            format_bytes(before.bytes),
            format_bytes(after.bytes),
            _change(before.bytes, after.bytes),
        ),
        Comparison(
            "Steps",
            format_count(before.steps, "op"),
            format_count(after.steps, "kernel"),
            _change(before.steps, after.steps, "fewer"),
        ),
    ]


def caveat(explanation: Explanation) -> str:
    """What `changes` could not count."""
    note = "A loop whose length the data decides counts as one step, and each branch counts once."
    return note * depends_on_data(explanation.written)


def main_cause(explanation: Explanation) -> str:
    """How the measured gain divides, and what the rewrites removed."""
    sentences, gain = [], explanation.gain
    if gain and gain.speedup > 1 and not gain.is_within_noise and "unfused" in gain.microseconds:
        unfused, fused, chosen = (gain.microseconds[name] for name in _PLANS)
        search = "rewrites and tuning" if leading_rules(explanation) else "the choice of kernels by timing"
        sentences.append(
            f"Plain fusion gives {_factor(unfused / fused)}, and {search} a further {_factor(fused / chosen)}."
        )
    if gone := [(line, runs) for line, runs in executed(explanation.written) if line.is_eliminated]:
        arrays, moved = sum(runs for _, runs in gone), sum(runs * line.bytes for line, runs in gone)
        counted = format_count(arrays, "written array")
        sentences.append(f"The plan never computes {counted}, which spares {format_bytes(moved)} of traffic.")
    if not leading_rules(explanation):
        sentences.append("No rule changed the arithmetic.")
    return " ".join(sentences)


def leading_rules(explanation: Explanation) -> list[RuleUse]:
    """The rewrites that do more than tidy views."""
    tidying = {rule.name for rule in rules.library(["views.egg"])}
    return [
        x for x in explanation.rules if x.kind == "user" or (x.kind != "fusion" and x.name not in tidying)
    ]


def split_identity(rule: RuleUse) -> tuple[str, str]:
    """Its equation, and what the library says after that, such as when it holds."""
    condition = rule.kind != "user" and re.search(
        r", (?=(?:if|for|in|along|over|and likewise|with|so|unless|where|which) )", rule.identity
    )
    return (
        (rule.identity[: condition.start()], rule.identity[condition.end() :].partition(". ")[0])
        if condition
        else (rule.identity, "")
    )


def rule_kind(rule: RuleUse) -> str:
    return _KINDS.get(rule.kind, rule.kind)


def other_causes(explanation: Explanation) -> list[tuple[str, str]]:
    """What shaped the plan beside its rewrites, each under a label."""
    causes = {
        "Fusion": _fusion(explanation),
        "Loops": _loops(explanation),
        "Calls": _calls(explanation),
        "Precision": _precision(explanation),
        "Weights": _weights(explanation),
        "Guard": _guard(explanation),
        "Most time": _most_time(explanation),
    }
    return [(label, text) for label, text in causes.items() if text]


def _factor(ratio: float, decimals: int = 2) -> str:
    return f"{ratio:,.{0 if ratio >= 20 else 1 if ratio >= 2 else decimals}f}x"


def _change(before: int, after: int, less: str = "less") -> str:
    if math.isclose(before, after, rel_tol=0.01):
        return "the same"
    if not (before and after):
        return ""
    return f"{_factor(before / after)} {less}" if before > after else f"{_factor(after / before)} more"


def _fusion(explanation: Explanation) -> str:
    lines = executed([line for line in explanation.chosen if line.kind is not LineKind.GUARD])
    fused = sum(runs for line, runs in lines if len(line.ops) > 1)
    return f"in {format_count(fused, 'kernel')}, several ops run with no array stored between them" * bool(
        fused
    )


def _loops(explanation: Explanation) -> str:
    before, after = (
        [x for x in walk(lines) if x.kind is LineKind.LOOP]
        for lines in (explanation.written, explanation.chosen)
    )
    if not before:
        return ""
    parallel = sum(bool(loop.note) for loop in after)
    kept = f"{len(after)} in native code" if after else "none is left: ops on whole arrays do the work"
    return f"{len(before)} written; {kept}" + f", {parallel} of them in parallel" * bool(parallel)


def _calls(explanation: Explanation) -> str:
    calls = (line for line in walk(explanation.chosen) if line.kind is LineKind.CALL)
    return ", ".join(dict.fromkeys(f"{line.ops[0]} ({line.note})" for line in calls))


def _precision(explanation: Explanation) -> str:
    """Only where some products are in a narrow format."""
    before, after = _narrow_products(explanation.written), _narrow_products(explanation.chosen)
    return after + f" (as written: {before or 'none'})" * bool(after and before != after)


def _narrow_products(lines: Sequence[Line]) -> str:
    flops: Counter[str] = Counter()
    for line, runs in executed(lines):
        flops[line.precision] += runs * line.flops
    shares = [(name, count / flops.total()) for name, count in flops.most_common() if count and " x " in name]
    return ", ".join(f"{share:.0%} of the FLOPs in {name}" for name, share in shares[:3])


def _weights(explanation: Explanation) -> str:
    launches = sum(kernel.launches for kernel in explanation.kernels if kernel.stage == "prepare")
    return f"packed or precomputed once at bind, by {format_count(launches, 'kernel')}" * bool(launches)


def _guard_launches(explanation: Explanation) -> int:
    return totals([line for line in explanation.chosen if line.kind is LineKind.GUARD]).steps


def _guard(explanation: Explanation) -> str:
    launches = _guard_launches(explanation)
    return (
        f"each call checks that regrouping kept its accuracy, in {format_count(launches, 'more kernel')}"
        * bool(launches)
    )


def _most_time(explanation: Explanation) -> str:
    kernel = next((kernel for kernel in explanation.kernels if kernel.stage == "call"), None)
    if kernel is None or not explanation.predicted_microseconds:
        return ""
    line = next((line for line in walk(explanation.chosen) if line.kernel == kernel.name), None)
    ops = ", ".join(list(dict.fromkeys(line.ops if line and line.ops else kernel.ops))[:MOST_OPS])
    share = kernel.total_microseconds / explanation.predicted_microseconds
    is_timed = all(each.cost == "measured" for each in explanation.kernels if each.stage == "call")
    runs = format_count(kernel.launches, "run")
    return f"{'an estimated ' * (not is_timed)}{share:.0%} of a call is {runs} of {kernel.name} ({ops})"
