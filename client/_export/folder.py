"""Exports a plan for C: an object file, its header, the prepared weights and an example."""

import re
from collections.abc import Sequence

from zyxc._export.c_files import c_example, c_header
from zyxc._export.interface import CallInterface
from zyxc._export.object_file import build_model_object
from zyxc._export.stages import export_stages
from zyxc._export.weights_file import WeightsFile
from zyxc._plans.greedy import greedy_plan
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.typecheck.messages import format_names
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import Attachment
from zyxc.compiler.plan.written import graph_of
from zyxc.runtime.host.target_validation import validate_target
from zyxc.runtime.host.targets import host_architecture

EXAMPLE = "example.c"


def exported_files(plan: Plan, attachment: Attachment, name: str) -> dict[str, Sequence[bytes | memoryview]]:
    """The parts of each file, by its name. `name` begins the names of the files and of all that C sees."""
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise BadValueError(f"the name must be a C identifier that starts with a letter, not {name!r}")
    _check_target(plan)
    _check_calls(plan)
    _check_inputs(attachment)
    forms = [plan]
    if plan.is_guarded:
        forms.append(greedy_plan(graph_of(plan), plan.target))
        _check_calls(forms[-1])
    assert not forms[-1].is_guarded

    interface, weights = CallInterface.of(plan, attachment), WeightsFile()
    stages = [export_stages(form, attachment, interface, weights) for form in forms]
    prepare, calls = [x for deferred, _ in stages for x in deferred], [call for _, call in stages]
    stamp = weights.stamp(code.binary for form in forms for code in form.kernels)
    return {
        f"{name}.o": [build_model_object(name, plan.target, interface, prepare, calls, stamp, weights)],
        f"{name}.h": [c_header(name, plan.target, interface).encode()],
        f"{name}.weights": [stamp, *weights.parts],
        EXAMPLE: [c_example(name).encode()],
    }


def _check_target(plan: Plan) -> None:
    target = plan.target
    if "cuda" in target.devices:
        raise BadValueError(f"a plan for {target} cannot be exported: compile it with --target cpu")
    validate_target(target)
    if target.system != "linux":
        raise BadValueError(f"a plan for {target.system} cannot be exported: compile it on Linux")
    # Asking for the CPU's features takes assembly, which llvmlite reads only for the machine that it runs on.
    if target.architecture == "x86_64" != host_architecture():
        raise BadValueError("a plan for x86_64 can be exported only on x86_64")


def _check_calls(plan: Plan) -> None:
    if names := list(dict.fromkeys(callee.name for callee in plan.callees)):
        raise BadValueError(
            f"the plan cannot be exported, since it calls {format_names(names)}, which only Python provides"
        )


def _check_inputs(attachment: Attachment) -> None:
    unbound = [x for x in attachment.inputs if x.position is not None and x.name not in attachment.weights]
    if names := [x.name for x in unbound if x.frozen]:
        raise BadValueError(
            f"the plan has no values for the frozen {format_names(names)}: bind them, and save it with weights=True"
        )
    if names := [x.name for x in unbound if x.bounds]:
        raise BadValueError(
            f"the plan cannot be exported, since it holds for only some values of {format_names(names)}"
        )
