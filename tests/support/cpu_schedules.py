"""Compiles a graph for a CPU with schedules other than the likeliest."""

from itertools import count
from unittest.mock import patch

from compiling import compile_document

from zyxc.compiler.backends.cpu.backend import CpuBackend


def compile_choosing(choose, graph, target="cpu"):
    """Each kernel gets the variant that `choose(kernel, variants)` gives."""
    offered = CpuBackend.variants
    with patch.object(CpuBackend, "variants", lambda self, kernel: [choose(kernel, offered(self, kernel))]):
        return compile_document(graph, target)


def each_schedule(graph, target="cpu", types=None):
    """Programs in which every kernel has had each of its schedules. The set `types` gathers their classes."""
    counts, types = {1}, set() if types is None else types
    for pick in count():
        if pick >= max(counts):
            return

        def choose(kernel, variants, pick=pick):
            counts.add(len(variants))
            variant = variants[pick % len(variants)]
            types.add(type(variant.schedule))
            return variant

        yield compile_choosing(choose, graph, target)
