"""Records the statements of a plan with control flow for its explanation, with loops and branches kept."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from zyxc.compiler.ir.primitives.attributes import FunctionCall
from zyxc.compiler.loops.linker import Linker
from zyxc.compiler.loops.statements import (
    Buffer,
    CallOut,
    CallRegion,
    Choose,
    Compute,
    Repeat,
    Suite,
    SwapBuffers,
)
from zyxc.compiler.plan import Space
from zyxc.compiler.report.formula import Description, describe_call, describe_group, trip_count
from zyxc.compiler.report.program import Array, Json, ProgramRecord, input_array, output_array


def record_program(program: Suite, linker: Linker, callees: Mapping[FunctionCall, str]) -> Json:
    """`callees` has the name under which the report lists each call."""
    lister = _Lister(linker, callees)
    call = list(lister.steps(program))
    return lister.record.finish(lister.prepare, call)


def _known(array: Hashable) -> Array | None:
    if not (isinstance(array, Buffer) and array.home):
        return None
    space, position, *_ = array.home
    names = {
        Space.INPUT: input_array(position),
        Space.OUTPUT: output_array(position),
        Space.CONSTANT: "constant",
    }
    return names.get(space)


class _Lister:
    def __init__(self, linker: Linker, callees: Mapping[FunctionCall, str]) -> None:
        self._linker, self._callees = linker, callees
        self.record = ProgramRecord(_known)
        self.prepare: list[Any] = []

    def steps(self, block: Suite) -> Iterator[Any]:
        """Checks and the binding of sizes are left out."""
        for statement in self._linker.unlinked[id(block)]:
            match statement:
                case Compute(group, inputs, target):
                    kernel = self._linker.kernel_of.get(id(statement))
                    yield self.record.step(kernel, describe_group(group), inputs, [target.buffer])
                case CallOut(call, pointers, outputs):
                    args = [pointer.buffer for pointer in pointers]
                    yield self.record.step(self._callees[call], describe_call(call), args, outputs)
                case SwapBuffers(source, target):
                    yield self.record.step(None, Description("{0}", [], [], "", 0, 0), [source], [target])
                case CallRegion():
                    yield from self._region(statement)
                case Repeat(index, condition, body, task_steps):
                    trips = trip_count(index, is_conditional=condition is not None)
                    yield {"trips": trips, "parallel": bool(task_steps), "body": list(self.steps(body))}
                case Choose(condition, then, otherwise):
                    branches = {"then": list(self.steps(then)), "otherwise": list(self.steps(otherwise))}
                    yield {"condition": self.record.array(condition), **branches}

    def _region(self, region: CallRegion) -> list[Any]:
        """The steps of its own plan, on the buffers that it is given."""
        plan, canonical = self._linker.region_of[id(region)]
        program = plan.report["explanation"]["program"]
        buffers = {input_array(n): region.inputs[old].buffer for n, old in enumerate(canonical.input_origins)}
        buffers |= {output_array(n): buffer for n, buffer in enumerate(region.outputs)}

        def step(number: int, *arrays: list[Array]) -> list[Any]:
            group = program["groups"][number]
            args, results = ([buffers.get(str(x), (id(region), x)) for x in each] for each in arrays)
            description = Description.read(group)
            return self.record.step(group["kernel"], description, args, results, is_guard=group["guard"])

        self.prepare += [step(*each) for each in program["prepare"]]
        return [step(*each) for each in program["call"]]
