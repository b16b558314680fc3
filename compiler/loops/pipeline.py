"""Compiles a graph with control flow: optimise -> bufferize -> parallelise -> link -> generate the driver."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import TypeAlias

from zyxc.compiler.assemble.buffer_assignment import aligned
from zyxc.compiler.autotune.call_timer import CallTimer
from zyxc.compiler.autotune.schedule_tuner import Meter
from zyxc.compiler.backends.cpu.driver import build_driver
from zyxc.compiler.backends.cuda.driver import build_host_driver
from zyxc.compiler.ir.canonical import named_sizes, structural_hash
from zyxc.compiler.ir.control import with_effects
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.graph_json import write_graph
from zyxc.compiler.ir.primitives.attributes import Violation
from zyxc.compiler.ir.sizes import Size
from zyxc.compiler.ir.substitution import Substitution
from zyxc.compiler.loops.bufferize import Constants, bufferize, copy_statement
from zyxc.compiler.loops.checks import with_checks
from zyxc.compiler.loops.linker import Linker
from zyxc.compiler.loops.liveness import prune
from zyxc.compiler.loops.merging import merge_loops
from zyxc.compiler.loops.parallel import mark_parallel_loops
from zyxc.compiler.loops.provenance import of_copy
from zyxc.compiler.loops.report import loops_report
from zyxc.compiler.loops.selection import Selector
from zyxc.compiler.loops.simplify import Simplifier
from zyxc.compiler.loops.statements import (
    Bind,
    Buffer,
    CallOut,
    CallRegion,
    Pointer,
    Require,
    RequireAccuracy,
    Suite,
)
from zyxc.compiler.loops.vectorize import StrictVectorizer, Vectorizer
from zyxc.compiler.lowering.pipeline import LoweredGraph
from zyxc.compiler.options import Options
from zyxc.compiler.placement.topology import Topology
from zyxc.compiler.plan import (
    ACCURACY_GUARD,
    FAULT,
    Address,
    Check,
    DebugInfo,
    Plan,
    Space,
    Stage,
    Step,
    Transfer,
)
from zyxc.compiler.profiler import Checker, KernelStore
from zyxc.compiler.target import Device, Target

RegionCompiler: TypeAlias = Callable[[Graph, Target, Options], Plan]
"""For a graph without control flow."""


def compile_loops(
    lowered: LoweredGraph,
    target: Target,
    options: Options,
    compile: RegionCompiler,
    meters: Mapping[Device, Meter],
    checkers: Mapping[Device, Checker],
    timer: CallTimer,
    kernels: KernelStore | None = None,
) -> Plan:
    """All of it runs on one device: the GPU if an input, an output or a pinned node is there."""
    graph = replace(lowered.graph, outputs=lowered.graph.outputs[: len(lowered.written.outputs)])
    began, site, constants = time.monotonic(), Topology.of(graph, target, kernels=kernels), Constants()
    device: Device = (
        "cuda"
        if "cuda" in (*site.homes.inputs, *site.homes.outputs, *(x.device for x in graph.nodes))
        else "cpu"
    )
    homes, staged_bytes = _homes(graph, [home == device for home in site.homes.outputs])
    program = bufferize(optimize(graph, options), homes, constants)
    if device == "cpu":
        mark_parallel_loops(program, target.threads)

    regions = {statement.graph for statement in program.walk() if isinstance(statement, CallRegion)}
    each, catalog = replace(options, budget=options.budget / (len(regions) + 1)), site.catalogs[device]
    meter = replace(meters[device], budget=each.budget) if device in meters else None
    selector = Selector(catalog, meter, checkers.get(device))
    linker = Linker(
        catalog, selector, device, constants, lambda region: compile(region, target.on(device), each)
    )
    linker.link(program)

    sizes, checks, fault = named_sizes(graph), _checks(program), Address(Space.OUTPUT, len(graph.outputs), 0)
    if device == "cpu":
        driver, args, arena = build_driver(
            program, target.on(device), sizes, fault, linker.scratch_bytes, staged_bytes
        )
    else:
        driver, args, arena = build_host_driver(program, sizes, fault if checks else None, staged_bytes)
    first = linker.step(driver, args)
    commits = _commits(graph, homes, site.homes.outputs, linker)
    steps = (first, *commits.values())
    copies = (of_copy(graph.nodes[graph.outputs[position]].location) for position in commits)
    is_on_gpu = device == "cuda"
    plan = Plan(
        hash=structural_hash(graph),
        graph=json.dumps(write_graph(graph), separators=(",", ":")),
        target=target,
        options=options,
        inputs=graph.inputs,
        outputs=graph.output_types,
        checks=checks,
        constants=bytes(constants.data),
        kernels=tuple(linker.kernels),
        prepare=linker.prepare_stage(),
        prepared_bytes=linker.prepared_bytes * (not is_on_gpu),
        call=Stage(steps, 0, arena) if is_on_gpu else Stage(steps, arena),
        report={},
        sizes=sizes,
        gpu_prepared_bytes=linker.prepared_bytes * is_on_gpu,
        gpu_inputs=frozenset(range(len(graph.inputs) * is_on_gpu)),
        gpu_outputs=frozenset(n for n, home in enumerate(site.homes.outputs) if home == "cuda"),
        callees=tuple(linker.callees),
        debug=DebugInfo((linker.driver_provenance, *copies), tuple(linker.sites)),
    )
    report = loops_report(plan, program, linker, catalog.backend.roofline, timer)
    return replace(plan, report=report | {"seconds": round(time.monotonic() - began, 3)})


def optimize(graph: Graph, options: Options) -> Graph:
    """The outputs after the graph's own are its checks."""
    results, graph = len(graph.outputs), with_checks(merge_loops(with_effects(graph)))
    vectorizer = Vectorizer if options.numerics == "default" else StrictVectorizer
    for rewrite in (Simplifier, Simplifier, vectorizer, Simplifier):
        graph = rewrite.run(prune(graph, results))[0]
    return Substitution({}, (f"l{number}" for number in count())).graph(prune(graph, results))


def _checks(program: Suite) -> tuple[Check, ...]:
    failing = [x for x in program.walk() if isinstance(x, Bind | Require | RequireAccuracy | CallOut)]
    is_guarded = any(isinstance(x, RequireAccuracy) or x[-1] is Violation.ACCURACY for x in failing)
    return FAULT * bool(failing) + (ACCURACY_GUARD,) * is_guarded


def _homes(graph: Graph, are_near: Sequence[bool]) -> tuple[list[Buffer], Size]:
    """An output waits in the arena if it may take an input's memory, or belongs on the other device."""
    donated, homes = {spec.donate for spec in graph.inputs}, []
    end: Size = 0
    for position, type in enumerate(graph.output_types):
        is_staged = (position in donated or not are_near[position]) and type.nbytes != 0
        home = Address(Space.ARENA, 0, end) if is_staged else Address(Space.OUTPUT, position, 0)
        homes.append(Buffer(type.nbytes, home))
        end += aligned(type.nbytes) * is_staged
    return homes, end


def _commits(
    graph: Graph, homes: Sequence[Buffer], devices: Sequence[Device], linker: Linker
) -> dict[int, Step | Transfer]:
    """By output. They follow the driver, so Ctrl-C can stop that, and a call that fails leaves its inputs alone."""
    steps: dict[int, Step | Transfer] = {}
    for position, (type, buffer, device) in enumerate(zip(graph.output_types, homes, devices, strict=True)):
        source, output = (
            Pointer(buffer).address._replace(device=linker.device),
            Address(Space.OUTPUT, position, 0),
        )
        if source.space is Space.ARENA and device == linker.device:
            steps[position] = linker.copy_step(copy_statement(type, buffer, Buffer(type.nbytes, output)))
        elif source.space is Space.ARENA:
            steps[position] = Transfer(source, output, type.nbytes)
    return steps
