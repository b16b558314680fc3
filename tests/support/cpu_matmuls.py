"""Matmuls of small whole numbers, which every order of summing gets exactly right."""

import numpy as np
from cpu_schedules import compile_choosing

from zyxc.compiler.kernel.description import Kind

PLAIN = [("y", "matmul", ["a", "b"])]
LINEAR = [("t", "matrix_transpose", ["b"]), ("p", "matmul", ["a", "t"]), ("y", "subtract", ["p", "c"])]
GRADIENT = [("t", "matrix_transpose", ["a"]), ("y", "matmul", ["t", "b"])]


def compile_as(words, graph, target="cpu"):
    """Compiles a graph with the first schedule for its matmul whose description has these words."""

    def choose(kernel, variants):
        wanted = words if kernel.kind is Kind.CONTRACTION else ""
        return next(variant for variant in variants if wanted in str(variant.schedule))

    return compile_choosing(choose, graph, target)


def whole_numbers(dtype=np.float32, **shapes):
    rng = np.random.default_rng(0)
    return {name: rng.integers(-3, 4, shape).astype(dtype) for name, shape in shapes.items()}


def product(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype)
