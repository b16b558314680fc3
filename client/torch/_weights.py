"""Binds a Program to each module that calls it, and again when PyTorch records a change of its weights."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from zyxc._program import Program
from zyxc.compiler.ir.dtypes import Array


class _Binding(NamedTuple):
    state: list[tuple[int, int]]
    program: Program
    watchers: list[weakref.ref[torch.Tensor]]
    memory: list[torch.Tensor]
    """Held so that no later `.data` of a weight can have the address of this one."""


class Bindings:
    def __init__(self, program: Program) -> None:
        _record_optimizer_steps()
        self._program = program
        self._bindings: dict[tuple[int, ...], _Binding] = {}

    def find(self, weights: Sequence[torch.Tensor], read: Callable[[], Mapping[str, Array]]) -> Program:
        """The Program bound to `weights`, whose values `read` gives."""
        key = tuple(map(id, weights))
        try:
            state = [(weight._version, weight.data_ptr()) for weight in weights]
        except RuntimeError:  # A tensor that was made in inference mode keeps no record of changes.
            return self._program.bind(read())
        binding = self._bindings.get(key)
        if binding is None or binding.state != state:
            # A binding goes with the first of its weights, whose id another tensor may then take.
            watchers = [weakref.ref(weight, lambda _: self._bindings.pop(key, None)) for weight in weights]
            memory = [weight.detach() for weight in weights]
            binding = self._bindings[key] = _Binding(state, self._program.bind(read()), watchers, memory)
        return binding.program


@cache
def _record_optimizer_steps() -> None:
    """Fused optimizers, and those that write through `.data`, do not record their changes by themselves."""

    def record(optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        stepped = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        torch.autograd.graph.increment_version(stepped)

    register_optimizer_step_post_hook(record)
