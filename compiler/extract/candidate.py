"""A kernel that selection may choose, and what every such kernel must keep to."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.ir.graph import Node

MAX_MEMBERS = 64
MAX_LEAVES = 24
PREPARE_WEIGHT = 1e-3
"""What a microsecond of the prepare stage counts for, beside one of every call."""


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """A kernel that could be part of a plan."""

    members: dict[int, Node]
    """The classes that it computes, each with the term it uses."""
    leaves: frozenset[int]
    outputs: tuple[int, ...]
    """The members that it stores, the last of all members first."""
    signature: int
    """Candidates that have the same one are expected to take the same time."""
    estimate: float
    moved: float
    """Bytes read and written."""
    loops: Hashable = None
    """If it could be joined with another kernel: the loops that both must have."""
    weight: float = 1.0
    """`PREPARE_WEIGHT` for a kernel of the prepare stage."""
    guarding: float = 0.0
    """The estimated time of the accuracy guard's work on its regrouped members."""


Selection: TypeAlias = dict[int, Candidate]
"""For each class that is stored, the kernel that stores it."""


def estimated(kernel: Candidate) -> float:
    return (kernel.estimate + kernel.guarding) * kernel.weight


def is_orderable(egraph: EGraph, leaves: Iterable[int], output: int) -> bool:
    """Kernels cannot wait for each other in a cycle if each one's outputs rank above all its leaves."""
    classes = egraph.classes
    return all(classes[leaf].frozen or classes[leaf].rank < classes[output].rank for leaf in leaves)
