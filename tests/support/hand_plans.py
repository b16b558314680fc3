"""Small kernels and plans written by hand, so that the runtime is tested without the compiler."""

from dataclasses import replace
from functools import cache

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Input, TensorType
from zyxc.compiler.options import Options
from zyxc.compiler.plan import Address, KernelCode, Plan, Space, Stage, Step
from zyxc.runtime.host.targets import host_target
from zyxc.runtime.native.loader import build_object


def floats(*shape):
    return TensorType(DType.FLOAT32, shape)


def at(space, position=0, offset=0):
    return Address(Space(space), position, offset)


@cache
def kernel(body, arguments, tasks=1, chunk=1, scratch_bytes=0, declarations=""):
    """Runs `body` for `chunk` values of `%i` in each task. Its arguments are `%a0`, `%a1` and so on."""
    loads = "\n".join(
        f"%at{n} = getelementptr ptr, ptr %args, i64 {n}\n%a{n} = load ptr, ptr %at{n}"
        for n in range(arguments)
    )
    source = f"""{declarations}
    define void @kernel(ptr %args, i64 %task, ptr %scratch) nounwind {{
    entry:
      {loads}
      %first = mul i64 %task, {chunk}
      %end = add i64 %first, {chunk}
      br label %loop
    loop:
      %i = phi i64 [ %first, %entry ], [ %next, %loop ]
      {body}
      %next = add i64 %i, 1
      %more = icmp ult i64 %next, %end
      br i1 %more, label %loop, label %exit
    exit:
      ret void
    }}"""
    return KernelCode("kernel", "cpu", source, build_object(source), tasks, scratch_bytes)


def elementwise(operation, operands, tasks=1, chunk=1, element="float", declarations=""):
    """`operation` sees its operands' elements as `%x0`, `%x1` and so on. The result goes to one more."""
    body = [f"%p{n} = getelementptr {element}, ptr %a{n}, i64 %i" for n in range(operands + 1)]
    body += [f"%x{n} = load {element}, ptr %p{n}" for n in range(operands)]
    body += [f"%y = {operation}", f"store {element} %y, ptr %p{operands}"]
    return kernel("\n".join(body), operands + 1, tasks, chunk, declarations=declarations)


def make_plan(inputs, outputs, kernels, steps, arena_bytes=0, **fields):
    defaults = {
        "hash": "0" * 64,
        "graph": "{}",
        "target": host_target(),
        "options": Options(),
        "checks": (),
        "constants": b"",
        "prepare": Stage(),
        "prepared_bytes": 0,
        "report": {},
    }
    return Plan(
        inputs=tuple(spec if isinstance(spec, Input) else Input(spec) for spec in inputs),
        outputs=tuple(outputs),
        kernels=tuple(kernels),
        call=Stage(tuple(Step(number, tuple(args)) for number, *args in steps), arena_bytes),
        **(defaults | fields),
    )


def sum_plan(tasks, chunk):
    """x + y."""
    type = floats(tasks * chunk)
    step = (0, at("input", 0), at("input", 1), at("output"))
    return make_plan([type, type], [type], [elementwise("fadd float %x0, %x1", 2, tasks, chunk)], [step])


def layer_plan(rows, columns):
    """x * (w * w) + b, of x and the frozen w and b. The prepare stage squares w."""
    type = floats(rows, columns)
    return make_plan(
        [type, Input(type, frozen=True), Input(type, frozen=True)],
        [type],
        [elementwise(f"{op} float %x0, %x1", 2, rows, columns) for op in ("fmul", "fadd")],
        [
            (0, at("input", 0), at("prepared", offset=64), at("arena", offset=128)),
            (1, at("arena", offset=128), at("input", 2), at("output")),
        ],
        arena_bytes=128 + type.nbytes,
        prepare=Stage((Step(0, (at("input", 1), at("input", 1), at("prepared", offset=64))),)),
        prepared_bytes=64 + type.nbytes,
    )


def copy_plan(type, copies=1):
    """Outputs that each hold the bytes of the one input."""
    code = elementwise("or i8 %x0, 0", 1, chunk=type.nbytes, element="i8")
    steps = [(0, at("input"), at("output", n)) for n in range(copies)]
    return make_plan([type], [type] * copies, [code], steps)


def checked_plan(check):
    """Passes its uint64 input on as its output, and as the scalar of `check`."""
    plan = copy_plan(TensorType(DType.UINT64, ()), copies=2)
    return replace(plan, outputs=plan.outputs[:1], checks=(check,))
