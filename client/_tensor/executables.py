"""Runs traces. One whose structure was seen before finds its executable here, and is not even lowered."""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zyxc._plan_source import obtain_plan
from zyxc._tensor.node import Node, Search
from zyxc._tensor.signature import Number
from zyxc._tensor.trace import Trace, lower
from zyxc.compiler.ir.canonical import canonicalize, structural_hash
from zyxc.compiler.ir.dtypes import Array, Scalar
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.placement import choose_target
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan_file import encode_plan
from zyxc.runtime.executable import Executable
from zyxc.runtime.host import host_target
from zyxc.server.cache_key import CacheKey
from zyxc.server.digest import compiler_digest
from zyxc.server.home import find_home
from zyxc.server.log import configure_log, log
from zyxc.server.plan_cache import PlanCache

MAX_STRUCTURES = 1024
MAX_STEPS = 100_000
"""Limits on the traces that are remembered, and on the steps in them all. The latest always stays."""


class Runner:
    """A graph, compiled and loaded. Without a `search`, its kernels are fused greedily."""

    def __init__(self, graph: Graph, search: Search | None) -> None:
        configure_log()
        canonical = canonicalize(graph)
        if search is None:
            plan = _greedy_plan(canonical.graph)
        else:
            target = choose_target(canonical.graph, search.targets or (host_target(),))
            plan, _ = obtain_plan(canonical.graph, target, search.options, search.server, lambda text: None)
        self.sizes = canonical.size_origins
        self._origins = canonical.input_origins
        self._executable = Executable(plan)
        self._prepared = self._executable.prepare({})

    def __call__(self, inputs: Sequence[Any], sizes: Sequence[int] | None = None) -> list[Array]:
        """`sizes` are the values of `self.sizes`."""
        return self._executable.run(self._prepared, [inputs[origin] for origin in self._origins], (), sizes)


def _greedy_plan(graph: Graph) -> Plan:
    # It counts as another compiler's work, so that no search ever takes it for its own.
    key = CacheKey(structural_hash(graph), host_target(), "strict", f"{compiler_digest()} greedy")
    cache = PlanCache(find_home())
    if (plan := cache.find(key, budget=0)) is None:
        from zyxc.compiler.greedy import compile_greedily  # Here, since a warm cache needs no compiler.

        plan = compile_greedily(graph, key.target)
        try:
            cache.write(key.id, encode_plan(plan))
        except OSError as error:
            log.info("a plan could not be stored: %s", error)
    return plan


@dataclass(frozen=True)
class _Variant:
    """A structure's executable, for which some numbers are constants and the others inputs."""

    runner: Runner
    constants: dict[int, Scalar]
    lifted: dict[int, np.dtype[Any]]

    def serves(self, numbers: Sequence[Scalar]) -> bool:
        return all(_same(numbers[position], number) for position, number in self.constants.items())

    def run(self, trace: Trace) -> list[Array]:
        inputs = [leaf.data for leaf in trace.leaves]
        if self.lifted:
            numbers = trace.numbers
            with np.errstate(over="ignore"):
                inputs += [_scalar(numbers[position], dtype) for position, dtype in self.lifted.items()]
        return self.runner(inputs)


def _same(a: Scalar, b: Scalar) -> bool:
    if a == b:
        return a != 0 or math.copysign(1, a) == math.copysign(1, b)
    return a != a and b != b


def _scalar(number: Scalar, dtype: np.dtype[Any]) -> Array:
    return np.array(number if dtype.kind in "biu" else float(number), dtype)


@dataclass
class _Table:
    """The variants of the structures that ran last."""

    entries: OrderedDict[Hashable, tuple[list[_Variant], int]] = field(default_factory=OrderedDict)
    steps: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def variants(self, key: Hashable, steps: int) -> list[_Variant]:
        with self.lock:
            if (entry := self.entries.pop(key, None)) is None:
                entry = [], steps
                self.steps += steps
                while self.entries and (len(self.entries) >= MAX_STRUCTURES or self.steps > MAX_STEPS):
                    self.steps -= self.entries.popitem(last=False)[1][1]
            self.entries[key] = entry
            return entry[0]


_table = _Table()


def run(trace: Trace, outputs: Sequence[Node], search: Search | None) -> list[Array]:
    """The values of `outputs`. Every leaf of the trace is data."""
    variants = _table.variants((trace.key(outputs), search), len(trace.steps))
    # The newest goes first, so that a schedule which comes back to its first value keeps to one plan.
    for variant in reversed(variants):
        if variant.serves(trace.numbers):
            return variant.run(trace)
    variant = _compile(trace, outputs, search, variants[-1] if variants else None)
    variants.append(variant)
    return variant.run(trace)


def _compile(trace: Trace, outputs: Sequence[Node], search: Search | None, last: _Variant | None) -> _Variant:
    """Once any number has changed all become inputs, since a second schedule may begin later.

    Only an exponent stays a constant until it changes itself: `x ** 2` is far cheaper than a power.
    """
    constants: dict[int, Scalar] = {}
    lifted: dict[int, np.dtype[Any]] = {}
    for position, (signature, operand) in enumerate(trace.places_of_numbers()):
        number, place = trace.numbers[position], signature.operands[operand]
        assert isinstance(place, Number)
        is_exponent = (signature.op, operand) == ("pow", 1)
        if last is None or (
            is_exponent and position in last.constants and _same(last.constants[position], number)
        ):
            constants[position] = number
        else:
            lifted[position] = place.dtype.numpy
    graph, _, _ = lower(trace, outputs, lifted)
    return _Variant(Runner(graph, search), constants, lifted)
