"""`zyxc run`."""

import math
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from zyxc._api.compile import is_onnx
from zyxc._api.program import ArraySpec, Program
from zyxc._cli.arguments import (
    DEFAULTS,
    BudgetFlag,
    NumericsFlag,
    RulesFlag,
    ServerFlag,
    SizeFlag,
    SourceArgument,
    TargetFlag,
    check_writable,
    compile_with_flags,
    load_or_compile,
    read_sizes,
)
from zyxc._cli.array_files import (
    OUTPUT_SUFFIXES,
    Expected,
    check_output_names,
    read_inputs,
    write_outputs,
)
from zyxc._cli.terminal import show, show_table, tell
from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.graph_json import parse_graph
from zyxc.compiler.ir.substitution import substitute_sizes
from zyxc.compiler.ir.typecheck.messages import format_names
from zyxc.runtime.profiling.random_inputs import make_up_inputs

if TYPE_CHECKING:
    from zyxc._profile.profile import Profile

VALUES_SHOWN = 4


def run_command(
    source: SourceArgument,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--inputs", metavar="FILE", help="An .npz, a .safetensors, or NAME=FILE.npy. May repeat."
        ),
    ] = None,
    random: Annotated[bool, typer.Option("--random", help="Make up the inputs that are not given.")] = False,
    size: SizeFlag = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="FILE", help="Save the outputs: .npz, .safetensors, or .npy for one."
        ),
    ] = None,
    profile: Annotated[
        Path | None,
        typer.Option(
            "--profile", metavar="FILE", help="Time each kernel, and write a .json trace that Perfetto opens."
        ),
    ] = None,
    target: TargetFlag = None,
    server: ServerFlag = None,
    numerics: NumericsFlag = DEFAULTS.numerics,
    budget: BudgetFlag = DEFAULTS.budget,
    rules: RulesFlag = None,
) -> None:
    """Run a graph or a saved plan, and save or describe its outputs.

    Entries of a file that name no input are ignored. Of two entries with one name, the later is used. An array of
    another dtype is converted if no value changes. bfloat16 is written to .npy and .npz as float32.

    --random gives the same values each time: normal floats, indices within their axis, and 0 or 1 for other
    integers. A named size that nothing determines takes its typical value.

    --profile binds the frozen inputs, warms up, and times one call. It prints the times by kernel and by source line.
    """
    check_writable(output, OUTPUT_SUFFIXES, source)
    check_writable(profile, (".json",), source)
    if profile and output and profile.resolve() == output.resolve():
        raise BadValueError(f"cannot write {profile}: it is given for both the outputs and the profile")
    given = read_sizes(size)
    sizes: dict[str, int] = {}
    if is_onnx(source):
        program = compile_with_flags(
            (Path(source), given), target, server, numerics, budget, one_plan=False, rules=rules or ()
        )
    else:
        # An ONNX model is compiled for its sizes. For a graph or a plan, a number is this call's.
        sizes = {name: n for name, n in given.items() if isinstance(n, int)}
        ranges = {name: size for name, size in given.items() if name not in sizes}
        program = load_or_compile(
            source, ranges, target, server, numerics, budget, to_run=True, rules=rules or ()
        )
    if output is not None:
        check_output_names(output, [spec.name for spec in program.outputs])
    arrays = read_inputs(inputs or [], {spec.name: _expected(program, spec) for spec in program.inputs})
    if random:
        program = program._for_inputs(arrays)
        sizes = program._sizes().complete(arrays, program._attachment.weights, sizes)
        made_up = _made_up(program, arrays.keys(), sizes.values())
        if made_up and arrays.ignored:
            tell(
                f"note: --random makes up {format_names(made_up)},"
                f" and no input is called {format_names(arrays.ignored)}"
            )
        arrays |= made_up
    timed = _profiled(program, arrays, sizes) if profile else None
    results = timed.result if timed else program(arrays, sizes=sizes)
    if output is None:
        _describe(results)
    else:
        write_outputs(output, results)
    if timed and profile:
        timed.save(profile)
        for line in [""] * (output is None) + timed.table().splitlines():
            show(line)


def _profiled(program: Program, arrays: Mapping[str, Array], sizes: Mapping[str, int]) -> "Profile":
    """A call that is given weights prepares them, which a served one would not."""
    frozen = {spec.name: arrays[spec.name] for spec in program.inputs if spec.frozen and spec.name in arrays}
    others = {name: array for name, array in arrays.items() if name not in frozen}
    return (program.bind(frozen) if frozen else program).profile(others, sizes=sizes)


def _expected(program: Program, spec: ArraySpec) -> Expected:
    """An axis that is neither fixed nor a plain named size counts as unbounded."""
    longest = {name: size.max for name, size in program.sizes.items()}
    sizes = (size if isinstance(size, int) else longest.get(size, math.inf) for size in spec.shape)
    return Expected(DType.of(spec.dtype), math.prod(max(size, 1) for size in sizes))


def _made_up(program: Program, given: Set[str], sizes: Iterable[int]) -> dict[str, Array]:
    """Arrays for the inputs that are neither `given` nor bound."""
    names = list(program._unbound - given)
    graph = parse_graph(program._plan.graph.encode()).graph
    graph = substitute_sizes(graph, dict(zip(program._plan.sizes, sizes, strict=False)))
    return dict(zip(names, make_up_inputs(graph, [program._positions[name] for name in names]), strict=True))


def _describe(results: Mapping[str, Array]) -> None:
    rows = []
    for name, array in results.items():
        dtype = DType.of(array.dtype)
        first = [_format_value(value) for value in array.reshape(-1)[:VALUES_SHOWN].tolist()]
        values = ", ".join(first + ["..."] * (array.size > VALUES_SHOWN))
        rows.append((name, str(TensorType(dtype, array.shape)), *_statistics(array), values))
    show_table(("Output", "Type", "Min", "Mean", "Max", "Values"), rows, numeric=("Min", "Mean", "Max"))


def _statistics(array: Array) -> list[str]:
    if array.size == 0:
        return [""] * 3
    with np.errstate(all="ignore"):
        return [
            _format_value(value.item()) for value in (array.min(), array.mean(dtype=np.float64), array.max())
        ]


def _format_value(value: float) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
