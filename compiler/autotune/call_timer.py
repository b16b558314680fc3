"""Prices calls. Those of the fixed list are timed here, on made-up matrices, and a user's own by its user."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from zyxc.compiler.autotune.schedule_tuner import Meter
from zyxc.compiler.backends.interface import Roofline
from zyxc.compiler.backends.registry import backend_for
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.library.calls import call_flops, is_lapack, library_function
from zyxc.compiler.ir.library.lapack import run_lapack
from zyxc.compiler.ir.primitives.attributes import FunctionCall
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.profiler import Timing
from zyxc.compiler.target import Target

BUDGET_SHARE = 0.25
LEAST_TIMED_MICROSECONDS = 50
"""A quicker call would be lost in what it costs to make it from Python."""
MOST_SAMPLES = 5
SAMPLING_SECONDS = 0.01

PYTHON_MICROSECONDS, _NATIVE_MICROSECONDS = 10, 0.15
_SHARE_OF_PEAK = 0.25
"""Of the rate for float32, which LAPACK is taken to reach in float64."""


class CallPrice(NamedTuple):
    microseconds: float
    is_measured: bool


class CallTimer:
    def __init__(self, roofline: Roofline, meter: Meter | None) -> None:
        """The meter is the CPU's, on which all calls run."""
        self.roofline, self._meter = roofline, meter
        self._seconds = BUDGET_SHARE * meter.budget if meter else 0.0
        self._timings: dict[str, Timing] = {}

    @classmethod
    def of(cls, target: Target, meter: Meter | None) -> "CallTimer":
        """A target that is only a GPU says nothing of its CPU, so the GPU's rates must do for both."""
        return cls(backend_for(target.on(target.device)).roofline, meter)

    def price(self, call: FunctionCall) -> CallPrice:
        if call.foreign and call.foreign.microseconds is not None:
            return CallPrice(call.foreign.microseconds, True)
        timing = self._timings.get(call.signature)
        return CallPrice(timing.microseconds, True) if timing else CallPrice(self._estimate(call), False)

    def measure(self, call: FunctionCall) -> bool:
        """Says whether it has a timing now that it did not have."""
        meter, key = self._meter, call.signature
        if meter is None or call.foreign or key in self._timings:
            return False
        timing = meter.store.get(meter.profiler.hardware, key) if meter.store else None
        if timing is None and LEAST_TIMED_MICROSECONDS <= self._estimate(call) <= 1e6 * self._seconds:
            start = time.perf_counter()
            timing = time_trial(_trial(call))
            self._seconds -= time.perf_counter() - start
            if meter.store:
                meter.store.put(meter.profiler.hardware, key, timing)
        if timing:
            self._timings[key] = timing
        return timing is not None

    def _estimate(self, call: FunctionCall) -> float:
        moved = sum(typical(type.nbytes) for type in (*call.arguments, *call.results)) / self.roofline.bytes
        if call.foreign:
            return PYTHON_MICROSECONDS + moved
        work = call_flops(call) / (_SHARE_OF_PEAK * self.roofline.flops) + moved
        return work + (
            _NATIVE_MICROSECONDS * typical(call.results[-1].elements)
            if is_lapack(call)
            else PYTHON_MICROSECONDS
        )


def _trial(call: FunctionCall) -> Callable[[], object]:
    arguments = list(map(_made_up, call.arguments))
    if not is_lapack(call):
        return lambda: library_function(call.name, call.settings)(*arguments)
    results = [np.empty(list(map(typical, shape)), dtype.numpy) for dtype, shape in call.results]
    return lambda: run_lapack(call.name, call.settings, arguments, results)


def _made_up(type: TensorType) -> Array:
    """A matrix is positive definite, and its own factor. Integers are pivots that swap nothing."""
    shape = tuple(map(typical, type.shape))
    if type.dtype.is_integer:
        return np.broadcast_to(np.arange(1, shape[-1] + 1, dtype=type.dtype.numpy), shape).copy()
    array = np.random.default_rng(0).random(shape)
    if len(shape) >= 2:
        array += np.eye(shape[-2], shape[-1]) * max(shape[-2:])
    return np.asarray(array, type.dtype.numpy)


def time_trial(trial: Callable[[], object]) -> Timing:
    """The first run may load a library, and does not count."""
    samples: list[float] = []
    while len(samples) < 2 or (len(samples) <= MOST_SAMPLES and sum(samples[1:]) < SAMPLING_SECONDS):
        start = time.perf_counter()
        trial()
        samples.append(time.perf_counter() - start)
    median = statistics.median(kept := samples[1:])
    return Timing(1e6 * median, (max(kept) - min(kept)) / median, len(kept))
