"""`torch.compile` under a tolerance: calibrates a compiled part for the weights of each module that calls it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from zyxc._api.arrays import fingerprint
from zyxc._api.program import Program
from zyxc._precision.calibrate import calibrate
from zyxc._precision.samples import Sample
from zyxc._precision.tolerance import warn_of_full_precision
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import NamedGraph
from zyxc.torch._settings import Settings
from zyxc.torch._tensors import to_array


class CalibratedPrograms:
    """The Programs of one graph. Dynamo gives the same graph to all modules of a class."""

    def __init__(
        self, graph: NamedGraph, samples: Sequence[Sample], settings: Settings, is_on_gpu: bool
    ) -> None:
        self._graph, self._samples, self._settings, self._is_on_gpu = graph, samples, settings, is_on_gpu
        self._full: Callable[[], Program] = cache(lambda: settings.compile(graph, is_on_gpu))
        self._latest: Program | None = None

    def bind(self, weights: Mapping[str, Any], earlier: Program | None) -> Program:
        """`earlier` is the Program that these very tensors had, before they changed."""
        arrays = {name: on_cpu(x) for name, x in weights.items()}
        for program in (earlier, self._latest):
            known = program._attachment.calibrated if program else {}
            if program and known and all(known[name] == fingerprint(arrays[name]) for name in known):
                return program.bind(arrays)
        if earlier is not None:
            if earlier._attachment.calibrated:
                warn_of_full_precision("its weights have changed, and other weights need new samples")
            return self._full().bind(arrays)
        by_position = {n: arrays[name] for n, name in enumerate(self._graph.input_names) if name in arrays}
        assert self._settings.tolerance is not None
        settings = self._settings.for_device(self._is_on_gpu)
        self._latest = calibrate(
            self._graph.with_rules(self._settings.rules),
            by_position,
            self._samples,
            self._settings.tolerance,
            *settings,
        )
        return self._latest.bind(arrays)


def on_cpu(value: Any) -> Array:
    """From what `to_input` gives."""
    return np.require(value if isinstance(value, np.ndarray) else to_array(value), None, ("C", "A"))


def misfit(value: Any, traced: Any) -> str | None:
    """What keeps a sample's value from being a graph's input, of which `traced` is the example."""
    if not isinstance(traced, torch.Tensor):
        return (
            None
            if isinstance(value, int | float)
            else f"a {type(value).__name__} where the call has a number"
        )
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__} where the call has a tensor"
    fits = value.ndim == traced.ndim and all(
        type(size) is not int or size == own for size, own in zip(traced.shape, value.shape, strict=True)
    )
    if fits and value.dtype == traced.dtype:
        return None
    return f"{value.dtype}{list(value.shape)} where the call has {traced.dtype}{list(traced.shape)}"
