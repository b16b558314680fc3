"""Lists the graph that a plan runs, with a line for each launch, from the steps in its report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from zyxc.compiler.report.formula import Description
from zyxc.compiler.report.program import Array, Json, output_array
from zyxc.server.explain.listing import Line, LineKind, folded, hoisted


def chosen_lines(report: Mapping[str, Any], name: Callable[[Array], str]) -> list[Line]:
    """The accuracy guard and the prepare stage come last, each as one line with a body."""
    program = report["explanation"].get("program") or _program_of_launches(report)
    lister = _StepLister(program["groups"], report["kernels"], name)
    guard = [step for step in program["call"] if lister.is_guard(step)]
    transfers = [each for each in report["transfers"] if each["stage"] == "call"]
    call: list[Line] = []
    for number, step in enumerate(program["call"]):
        call += (_transfer(each) for each in transfers if each["before"] == number)
        call += () if lister.is_guard(step) else lister.lines([step])
    call += (_transfer(each) for each in transfers if each["before"] >= len(program["call"]))
    # Statements write into buffers, so they must keep their order, and so must transfers.
    if "loops" not in report and not transfers:
        call = hoisted(call)
    apart = {LineKind.GUARD: guard, LineKind.BIND: program["prepare"]}
    return folded(call) + [
        Line(kind, body=folded(lister.lines(steps))) for kind, steps in apart.items() if steps
    ]


class _StepLister:
    def __init__(self, groups: Sequence[Json], kernels: Sequence[Json], name: Callable[[Array], str]) -> None:
        self._groups, self._name = groups, name
        self._callees = {each["name"]: each["schedule"] for each in kernels if each["kind"] == "call"}

    def is_guard(self, step: Any) -> bool:
        return isinstance(step, list) and bool(self._groups[step[0]]["guard"])

    def lines(self, steps: Sequence[Any]) -> list[Line]:
        return [
            line for x in steps for line in (self._control(x) if isinstance(x, dict) else [self._launch(*x)])
        ]

    def _launch(self, number: int, args: Sequence[Array], results: Sequence[Array]) -> Line:
        group = self._groups[number]
        kernel = group["kernel"]
        kind = LineKind.CALL if kernel in self._callees else LineKind.KERNEL if kernel else LineKind.INLINED
        line = Line.of(
            kind, Description.read(group), list(map(self._name, args)), list(map(self._name, results))
        )
        return replace(line, kernel=kernel, note=self._callees.get(kernel, ""))

    def _control(self, step: Json) -> list[Line]:
        if "body" in step:
            body, note = folded(self.lines(step["body"])), "in parallel" * step["parallel"]
            return [Line(LineKind.LOOP, note=note, count=step["trips"], body=body)]
        condition, arms = self._name(step["condition"]), (LineKind.THEN, LineKind.OTHERWISE)
        return [Line(arm, args=[condition], body=folded(self.lines(step[arm]))) for arm in arms if step[arm]]


def _transfer(transfer: Json) -> Line:
    return Line(LineKind.TRANSFER, formula=f"transfer to {transfer['to']}", bytes=transfer["bytes"])


def _program_of_launches(report: Mapping[str, Any]) -> Json:
    """For a plan of an earlier release, which knows each launch's ops and operands, but no formula or shape."""
    details, groups, steps = report["explanation"], [], list[Any]()
    for number, (entry, known) in enumerate(zip(report["kernels"], details["launches"], strict=True)):
        args = [*known["inputs"], *(steps[writer][2][0] for writer, _ in known["reads"])]
        fields = ", ".join(f"{{{position}}}" for position in range(len(args)))
        work = details["kernels"][entry["name"]]
        description = Description(
            f"[{', '.join(entry['ops'])}]({fields})", entry["ops"], [], "", work["flops"], work["bytes"]
        )
        groups.append({"kernel": entry["name"], "guard": entry.get("guard"), **description._asdict()})
        steps.append([number, args, [output_array(n) for n in known["outputs"]] or [f"t{number + 1}"]])
    return {"groups": groups, "prepare": [], "call": steps}
