"""Cases of the ops that take subscripts, against NumPy: indexing with a key, and einsum."""

import itertools

import numpy as np
from op_case import case, rounded, sample

ROWS, COLUMNS = np.array([[2], [-1], [2]]), np.array([0, 3, 0, -2], "int8")
KEYS = (
    *(np.s_[1], np.s_[..., -1], np.s_[1:, None, ::2], np.s_[::-1, 2, 5:0:-3], np.s_[:0], np.s_[...]),
    *(np.s_[ROWS], np.s_[:, COLUMNS], np.s_[ROWS, COLUMNS], np.s_[1:, ROWS, COLUMNS]),
    *(np.s_[ROWS, ::-2, COLUMNS], np.s_[1, :, COLUMNS], np.s_[:, ROWS, None, COLUMNS]),
)
EINSUMS = (
    ("ij,jk->ik", (5, 19), (19, 7)),
    ("ba", (3, 4)),
    ("ii", (4, 4)),
    ("iji->ji", (4, 3, 4)),
    ("iii->i", (3, 3, 3)),
    ("i,j", (3,), (4,)),
    ("bi, bi -> b", (3, 19), (3, 19)),
    ("bqhd,bkhd->bhqk", (2, 5, 3, 4), (2, 6, 3, 4)),
    ("...ij,...j->i...", (2, 1, 3, 4), (5, 4)),
    ("a...B,...", (2, 3, 4), (3,)),
    ("ij,jk,kl,l->i", (6, 5), (5, 7), (7, 4), (4,)),
    ("ij,ij,jk->k", (3, 1), (3, 4), (4, 2)),
    (",ij->", (), (3, 4)),
    ("ij,jk", (2, 0), (0, 3)),
)


def spelled(key):
    """The index arrays of a NumPy key, and its `key` attribute."""
    entries = key if isinstance(key, tuple) else (key,)

    def spell(entry):
        if isinstance(entry, slice):
            return ["slice", entry.start, entry.stop, entry.step]
        return "array" if isinstance(entry, np.ndarray) else "..." if entry is ... else entry

    return [entry for entry in entries if isinstance(entry, np.ndarray)], list(map(spell, entries))


def assigned(x, key, update):
    result = x.copy()
    result[key] = update
    return result


def added(x, key, update):
    result = x.copy()
    np.add.at(result, key, update)
    return result


def _items():
    for dtype, keys in (("float32", KEYS), ("bool", KEYS[3::4]), ("int16", KEYS[2::4])):
        x = sample(dtype, 3, 4, 19)
        for key in keys:
            (arrays, entries), update = spelled(key), sample(dtype, *x[key].shape, seed=1)
            yield case("getitem", [x, *arrays], x[key], key=entries)
            yield case("setitem", [x, update, *arrays], assigned(x, key, update), key=entries)
            yield case("additem", [x, update, *arrays], added(x, key, update), "norm", key=entries)
    x = sample("int16", 3, 4)
    for key, update in itertools.product((np.s_[1:], ROWS), (2.5, sample("int8", 4))):
        arrays, entries = spelled(key)
        yield case("setitem", [x, update, *arrays], assigned(x, key, update), key=entries)
    yield case("additem", [x, 1, ROWS], added(x, ROWS, 1), key=["array"])
    yield case("setitem", [x, x[None, :1], np.array(2)], assigned(x, 2, x[None, :1]), key=["array"])


def _einsums():
    for dtype, specs in (
        ("float32", EINSUMS),
        *((dtype, EINSUMS[:8:2]) for dtype in ("bool", "int8", "float16")),
    ):
        for subscripts, *shapes in specs:
            args = [sample(dtype, *shape, seed=seed) for seed, shape in enumerate(shapes)]
            expected = rounded(lambda *args, text=subscripts: np.einsum(text, *args), *args)
            yield case("einsum", args, expected, "norm", subscripts=subscripts)


def subscript_cases():
    return itertools.chain(_items(), _einsums())
