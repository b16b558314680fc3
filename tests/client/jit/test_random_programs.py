"""Seeded random programs of views, copies and writes, against NumPy."""

import random
import warnings

import numpy as np

DERIVE = [
    lambda a: a.T,
    lambda a: a[::-1],
    lambda a: a[..., 1:] if a.shape[-1] > 1 else a,
    lambda a: a[0] if a.ndim > 1 else a[None],
    lambda a: a.reshape(-1),
    lambda a: a.reshape(a.shape[::-1]),
    lambda a: np.swapaxes(a, 0, -1),
    lambda a: a[..., [0, -1]],
    lambda a: a + 1,
    lambda a: a.copy(),
    lambda a: np.ones(a.shape, a.dtype),
    lambda a: np.ascontiguousarray(a),
    lambda a: np.concatenate([a, a]),
]
WRITE = [
    lambda a, b: a.__iadd__(b.sum()),
    lambda a, b: a.__setitem__(0, b.max()),
    lambda a, b: np.negative(a, out=a),
    lambda a, b: a.__setitem__(Ellipsis, a[::-1]),
    lambda a, b: a.fill(3),
]


def random_program(seed):
    rng = random.Random(seed)
    steps = [
        (rng.choice(DERIVE + WRITE), rng.randrange(100), rng.randrange(100))
        for _ in range(rng.randint(4, 12))
    ]

    def program(x, y):
        arrays = [x, y]
        for step, first, second in steps:
            a, b = arrays[first % len(arrays)], arrays[second % len(arrays)]
            if step in WRITE:
                step(a, b)
            else:
                arrays.append(step(a))
        return arrays

    return program


def test_random_programs_do_what_numpy_does_and_most_compile(lenient_jit, agrees):
    warnings.filterwarnings("ignore", ".*runs uncompiled")
    x, y = np.arange(24).reshape(2, 3, 4), np.arange(6).reshape(3, 2)
    functions = [lenient_jit(random_program(seed)) for seed in range(40)]
    for function in functions:
        agrees(function, x, y)
    assert sum(len(function.programs) for function in functions) >= 30


def test_random_programs_do_what_numpy_does_as_their_sizes_change(lenient_jit, agrees):
    warnings.filterwarnings("ignore", ".*runs uncompiled")
    functions = [
        lenient_jit(random_program(seed), sizes=(("a", "b", None), ("b", None))) for seed in range(12)
    ]
    for function in functions:
        for a, b in [(2, 3), (1, 1), (5, 2), (1, 4)]:
            agrees(function, np.arange(a * b * 4).reshape(a, b, 4), np.arange(b * 2).reshape(b, 2))
    assert sum(any(program.sizes for program in function.programs) for function in functions) >= 8
