"""What an `Executable` needs beyond the CPU's part, if its plan uses the GPU."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.sizes import fixed
from zyxc.compiler.plan import Plan, Space, Step
from zyxc.runtime.cuda.array import AnyArray, GpuArray, gpu_allocator, on_cpu, on_gpu
from zyxc.runtime.cuda.device import current_gpu
from zyxc.runtime.cuda.driver import is_driven
from zyxc.runtime.cuda.steps import GpuKernel, GpuSteps, Twin, load_kernels


class GpuPlan:
    def __init__(self, plan: Plan) -> None:
        self._plan, self.device = plan, current_gpu()
        drivers = {step.kernel for step in plan.call.steps if isinstance(step, Step) and is_driven(step)}
        numbers = [
            number
            for number, code in enumerate(plan.kernels)
            if code.device == "cuda" and number not in drivers
        ]
        loaded = load_kernels(self.device, [plan.kernels[number] for number in numbers])
        self.kernels = dict(zip(numbers, loaded, strict=True))
        self.kernels |= {number: GpuKernel(plan.kernels[number], None) for number in drivers}
        self.allocators: dict[int, Callable[..., Any]] = {
            position: gpu_allocator(self.device, plan.outputs[position]) for position in plan.gpu_outputs
        }
        self.steps: Callable[..., GpuSteps] = partial(GpuSteps, self.device)
        self._in_prepare, self._in_call = (
            {at.position for step in stage.steps for at in step.args if at.space is Space.INPUT}
            for stage in (plan.prepare, plan.call)
        )

    def constants(self, constants: Array) -> Twin:
        return Twin(constants, GpuArray.upload(self.device, constants))

    def prepared(self, memory: Array) -> Twin:
        return Twin(memory, GpuArray.of_bytes(self.device, fixed(self._plan.gpu_prepared_bytes)))

    def move_frozen(self, frozen: Mapping[int, AnyArray]) -> tuple[list[Any], dict[int, AnyArray]]:
        """The prepare stage's inputs, and those that had to move and that calls read, which so move only once."""
        fixed_ones = {n: array for n, array in frozen.items() if self._plan.inputs[n].type.is_fixed}
        moved = {
            n: self._move(n, x) for n, x in fixed_ones.items() if n in self._in_prepare or n in self._in_call
        }
        kept = {n: array for n, array in moved.items() if n in self._in_call and array is not frozen[n]}
        return list(map(moved.get, range(len(self._plan.inputs)))), kept

    def move_inputs(self, inputs: Sequence[AnyArray], moved: Mapping[int, AnyArray]) -> list[Any]:
        """A call's inputs, each on the device where the plan reads it."""
        return [
            moved[n] if n in moved else self._move(n, array) if n in self._in_call else array
            for n, array in enumerate(inputs)
        ]

    def can_donate(self, inputs: Sequence[AnyArray], positions: Iterable[int]) -> list[int]:
        """Those that lie on the device of their output."""
        specs, on_gpu = self._plan.inputs, self._plan.gpu_outputs
        return [n for n in positions if isinstance(inputs[n], GpuArray) == (specs[n].donate in on_gpu)]

    def _move(self, position: int, array: AnyArray) -> AnyArray:
        return on_gpu(array, self.device) if position in self._plan.gpu_inputs else on_cpu(array)
