"""Checks that the parts of a plan from a file fit together. What does not raises a `ValueError`."""

from collections.abc import Iterator

from zyxc.compiler.ir.library.lapack import LAPACK
from zyxc.compiler.ir.library.routines import ROUTINES
from zyxc.compiler.ir.sizes import Size, symbols
from zyxc.compiler.plan import Address, KernelCode, Plan, Space, Step, Transfer


def validate_plan(plan: Plan) -> None:
    if any(x.donate not in range(len(plan.outputs)) for x in plan.inputs if x.donate is not None):
        raise ValueError("it donates an input to an output that is not there")
    if any(x.device not in (None, "cpu", "cuda") for x in plan.inputs):
        raise ValueError("an input's device is neither cpu nor cuda")
    if not set(plan.sizes).issuperset(s for size in _sizes_in(plan) for s in symbols(size)):
        raise ValueError("it uses a named size that it does not list")
    for positions, count in ((plan.gpu_inputs, len(plan.inputs)), (plan.gpu_outputs, len(plan.outputs))):
        if not positions.issubset(range(count)):
            raise ValueError("it puts an input or output on the GPU that is not there")
    steps = plan.prepare.steps + plan.call.steps
    addresses = {address for step in steps for address in step.args if address.space is not Space.SIZE}
    counts = {
        Space.INPUT: len(plan.inputs),
        Space.OUTPUT: len(plan.outputs) + len(plan.checks),
        Space.KERNEL: len(plan.kernels),
        Space.CALLEE: len(plan.callees),
    }
    if any(isinstance(step, Step) and not 0 <= step.kernel < len(plan.kernels) for step in steps) or any(
        not 0 <= address.position < counts.get(address.space, 1) for address in addresses
    ):
        raise ValueError("a step names a kernel, input or output that is not there")
    on_gpu = {Space.INPUT: plan.gpu_inputs, Space.OUTPUT: plan.gpu_outputs}
    if any(
        (at.position in on_gpu[at.space]) != (at.device == "cuda") for at in addresses if at.space in on_gpu
    ):
        raise ValueError("a step looks for an input or output on the wrong device")
    uses_gpu = plan.gpu_inputs or plan.gpu_outputs or any(at.device == "cuda" for at in addresses)
    if uses_gpu and "cuda" not in plan.target.devices:
        raise ValueError("it uses a GPU, and its target has none")
    for callee in plan.callees:
        if callee.owner != "user" and callee.name not in (LAPACK if callee.owner == "lapack" else ROUTINES):
            raise ValueError("it calls a function that is not on the fixed list")
    if any(len(x.nodes) != len(x.shares) for x in (*plan.debug.steps, *plan.debug.driven)):
        raise ValueError("a launch's nodes and their shares differ in number")
    for step in steps:
        if isinstance(step, Transfer):
            _validate_transfer(step.source, step.target)
        else:
            _validate_launch(plan.kernels[step.kernel], step.args)


def _validate_transfer(source: Address, target: Address) -> None:
    if source.device == target.device:
        raise ValueError("a transfer stays on one device")
    if source.space is Space.SIZE or target.space in (Space.SIZE, Space.INPUT, Space.CONSTANT):
        raise ValueError("a transfer reads or writes where it may not")


def _validate_launch(code: KernelCode, args: tuple[Address, ...]) -> None:
    is_driver = any(address.space is Space.RUNTIME for address in args)
    if not is_driver and any(at.device != code.device and at.space is not Space.SIZE for at in args):
        raise ValueError("a kernel is given another device's memory")
    if code.gemm and (code.device != "cuda" or len(args) < 3):
        raise ValueError("a call of cuBLAS needs three arrays on the GPU")


def _sizes_in(plan: Plan) -> Iterator[Size]:
    for type in (*(x.type for x in plan.inputs), *plan.outputs):
        yield from type.shape
    yield from (size for check in plan.checks for size in (check.length, check.count))
    yield from (axis.length for axis in plan.nonempty)
    yield from (size for code in plan.kernels for size in (code.tasks, code.scratch_bytes))
    for gemm in (code.gemm for code in plan.kernels if code.gemm):
        yield from gemm.extents
    yield from (address.offset for step in plan.call.steps for address in step.args)
    yield from (step.nbytes for step in plan.call.steps if isinstance(step, Transfer))
    yield from (plan.call.arena_bytes, plan.call.gpu_arena_bytes)
