"""The report of a plan with control flow: its driver, its statements' kernels, and its regions' searches."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from zyxc.compiler.autotune.call_timer import CallTimer
from zyxc.compiler.backends.interface import Roofline
from zyxc.compiler.ir.primitives.attributes import FunctionCall
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.kernel.work import body_cost, nbytes, points
from zyxc.compiler.loops.linker import Linker
from zyxc.compiler.loops.listing import record_program
from zyxc.compiler.loops.provenance import control_ops, ops_of
from zyxc.compiler.loops.statements import CallOut, Inline, Repeat, Suite
from zyxc.compiler.plan import Plan
from zyxc.compiler.report.alternatives import other_schedule
from zyxc.compiler.report.formula import callee_owner, describe_call
from zyxc.compiler.report.summary import call_microseconds
from zyxc.compiler.report.traffic import traffic

Json = dict[str, Any]

_UNPLACED: Json = {"nodes": [], "views": [], "inputs": [], "reads": [], "outputs": []}


def loops_report(plan: Plan, program: Suite, linker: Linker, roofline: Roofline, calls: CallTimer) -> Json:
    """Each kernel is listed once, with the time of one launch, however often a loop launches it."""
    regions = [region.report for region in linker.regions.values()]
    explained = [report["explanation"] for report in regions if "explanation" in report]
    called = dict.fromkeys(x.call for x in program.walk() if isinstance(x, CallOut))
    callees = {call: f"call_{number}" for number, call in enumerate(called)}
    own, details = _own_kernels(plan, program, linker, roofline, calls, callees)
    kernels = [*own, *(kernel for report in regions for kernel in report["kernels"])]
    prepare = [kernel for report in regions for kernel in report["prepare"]]
    saturations = [report["saturation"] for report in regions if "saturation" in report]
    loops = [statement for statement in program.walk() if isinstance(statement, Repeat)]
    timer, verdicts = linker.selector.timer, linker.selector.verdicts
    report = {
        "hash": plan.hash,
        "target": str(plan.target),
        "numerics": plan.options.numerics,
        "budget": plan.options.budget,
        "arena_bytes": typical(plan.call.arena_bytes) + typical(plan.call.gpu_arena_bytes),
        "rules": _total(report["rules"] for report in regions),
        "saturation": {"stop": "saturated", "held_back": [], "blocks": {"all": 0, "distinct": 0}}
        | {key: sum(each[key] for each in saturations) for key in ("iterations", "nodes", "classes")},
        "tuning": _total(
            [{"rounds": 0, "timed": timer.timed if timer else 0}, *(x.get("tuning", {}) for x in regions)]
        ),
        "check_failures": [
            *(x._asdict() for x in verdicts.failures),
            *(x for report in regions for x in report["check_failures"]),
        ],
        "microseconds": call_microseconds(kernels, []),
        "kernels": kernels,
        "prepare": prepare,
        "transfers": [],
        "loops": {"all": len(loops), "parallel": sum(bool(loop.task_steps) for loop in loops)},
    }
    if len(explained) == len(regions):
        report["explanation"] = {
            "rewrites": _total(each["rewrites"] for each in explained),
            "fusions": _total(each["fusions"] for each in explained),
            "kernels": details | {name: x for each in explained for name, x in each["kernels"].items()},
            "launches": [_UNPLACED] * len(kernels),
            "prepare": [_UNPLACED] * len(prepare),
            "refusals": [],
            "program": record_program(program, linker, callees),
        }
    return report


def _total(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total)


def _own_kernels(
    plan: Plan,
    program: Suite,
    linker: Linker,
    roofline: Roofline,
    calls: CallTimer,
    callees: Mapping[FunctionCall, str],
) -> tuple[list[Json], Json]:
    entries, details = [], {}

    def add(name: str, kind: str, ops: list[str], schedule: str, moved: int, flops: int, time: float) -> Json:
        described = {"name": name, "device": linker.device, "kind": kind, "ops": ops, "schedule": schedule}
        timed = {"bytes": moved, "microseconds": round(time, 3), "cost": "estimated", "check": "unchecked"}
        entries.append(described | timed | {"guard": False})
        details[name] = {"digest": name, "flops": flops, "bytes": moved, "runners_up": []}
        return entries[-1]

    if linker.device == "cpu":
        statements = list(program.walk())
        inlined = [statement.kernel for statement in statements if isinstance(statement, Inline)]
        time = sum(points(x.outer) * body_cost(x) for x in inlined) * roofline.lanes / roofline.ops
        name = plan.kernels[plan.call.steps[0].kernel].name  # type: ignore[union-attr]
        add(name, "driver", control_ops(program) or ["copy"], f"{len(inlined)} kernels inlined", 0, 0, time)
    for name, (entry, group) in linker.launched.items():
        kernel = entry.variant.main.kernel
        work = traffic(group)
        moved = min(nbytes(kernel.inputs + kernel.outputs), work.bytes)
        time = roofline.launch_microseconds + max(moved / roofline.bytes, work.flops / roofline.flops)
        added = add(
            name, str(kernel.kind), ops_of(group), str(entry.variant.schedule), moved, work.flops, time
        )
        if entry.timing:
            added |= {"microseconds": round(entry.timing.microseconds, 3), "cost": "measured"}
        if other := other_schedule(linker.selector.schedules[entry], entry):
            details[name]["runners_up"] = [other]
        if entry.digest in linker.selector.verdicts.passed:
            added["check"] = "passed"
    for call, name in callees.items():
        calls.measure(call)
        price, described = calls.price(call), describe_call(call)
        added = add(
            name,
            "call",
            [call.name],
            callee_owner(call),
            described.bytes,
            described.flops,
            price.microseconds,
        )
        added |= {"device": "cpu", "cost": "measured" if price.is_measured else "estimated"}
    return entries, details
