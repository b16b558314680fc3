"""Sizes that change get names, so that a few programs serve all lengths, and never a wrong one."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import zyxc
from zyxc import nn

TABLE = np.arange(128 * 4, dtype=np.float32).reshape(128, 4) / 100
ORDERS = {
    "from 0": list(range(100)),
    "from 1": list(range(1, 101)),
    "shuffled": np.random.default_rng(0).permutation(100).tolist(),
    "1 and 0 early": [37, 1, 0, *range(2, 99)],
}


def ranges(program):
    return {name: (size.min, size.max) for name, size in program.sizes.items()}


@pytest.mark.parametrize("order", ORDERS)
def test_a_hundred_lengths_take_at_most_three_programs(jit, agrees, floats, order):
    @jit
    def f(x, w):
        return np.abs(np.tanh((x + TABLE[: x.shape[0]]) @ w)).sum(0)

    for length in ORDERS[order]:
        agrees(f, floats(length, 4), floats(4, 3))
    assert len(f.programs) <= 3


def test_the_gradients_of_a_transformer_layer_serve_a_hundred_lengths(jit, floats):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    step = zyxc.value_and_grad(lambda x: zyxc.mean(layer(x) ** 3))
    jitted, exact = jit(step), jit(step, sizes=False)
    for length in range(1, 101):
        x = zyxc.asarray(floats(2, length, 8))
        value, gradient = jitted(x)
        assert gradient.shape == x.shape
        if length in (17, 100):
            for ours, theirs in zip((value, gradient), exact(x), strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-6)
    assert len(jitted.programs) <= 3


def stores_into_zeros(x):
    out = np.zeros((len(x) + 1, 4), np.float32)
    out[1:] = x
    out[-1] += 1
    return out


def writes_through_a_reshape(x):
    x.reshape(-1)[: len(x)] = 7


GENERAL = {
    "reshape": lambda x: x.reshape(x.shape[0], 2, 2).transpose(1, 0, 2).reshape(2, -1) + 1,
    "arange": lambda x: x[:, 0] * np.arange(x.shape[0]) + np.arange(1, len(x) + 1),
    "a constant's slice": lambda x: x * np.arange(200.0)[: len(x), None],
    "a mask's corner": lambda x: np.tri(64, dtype=np.float32)[: len(x), : len(x)] @ x,
    "triangles": lambda x: (
        np.tril(np.ones((len(x), len(x) + 2)), len(x) - 1) + np.eye(len(x), len(x) + 2) * x[0, 0]
    ),
    "diagonals": lambda x: (np.trace(x @ x.T), np.diagonal(x @ x.T, 1) * 2, np.diag(x @ x.T, -1) * 2),
    "the last row": lambda x: x[-1] + x[x.shape[0] - 1] + x[len(x) // 2],
    "tile and repeat": lambda x: np.tile(x[0], len(x)) + np.repeat(x[0], len(x)),
    "broadcast": lambda x: np.broadcast_to(x[0], (len(x), 4)) * np.full(x.shape, 2, np.float32),
    "a size as the fill": lambda x: np.full(len(x), len(x)) * x[:, 0],
    "pad": lambda x: np.pad(x, ((0, 64 - len(x)), (0, 0))),
    "numbers": lambda x: (x / len(x), x * np.sqrt(x.size), x * len(x) ** -0.5, x + len(x) % 3),
    "numpy's questions": lambda x: (x.sum() / np.size(x), np.shape(x), np.size(x, 0), x.nbytes),
    "returned sizes": lambda x: (x + 1, x.shape, divmod(x.size + 1, 3), len(x) / 2, isinstance(len(x), int)),
    "a returned view": lambda x: (x[: len(x) // 2], x.sum()),
    "a branch on data": lambda x: x + 1 if (x * x).sum() > 0 else x,
    "a comparison that holds": lambda x: x + 1 if 0 < len(x) < 1000 else x,
    "a store": stores_into_zeros,
    "a write": writes_through_a_reshape,
}


@pytest.mark.parametrize("name", GENERAL)
def test_a_named_size_serves_as_an_int(jit, agrees, floats, name):
    f = jit(GENERAL[name])
    for length in (3, 6, 1, 2, 17, 64):
        agrees(f, floats(length, 4))
    assert len(f.programs) == 2


PARTICULAR = {
    "a branch": lambda x: x + 1 if len(x) > 5 else x - 1,
    "parity": lambda x: x + 1 if len(x) % 2 else x - 1,
    "int": lambda x: x * int(x.shape[0]),
    "a loop": lambda x: sum(x[i] * i for i in range(len(x))),
    "math": lambda x: x / math.sqrt(len(x)),
    "a key": lambda x: x * {2: 5, 7: 9}.get(len(x), 1),
    "text": lambda x: (x + 1, f"{x.shape}"),
    "squeeze": lambda x: np.squeeze(x + 1),
    "a fixed bound": lambda x: x[:5] * 2,
    "a bound from the end": lambda x: TABLE[len(x) - 4 :] * 2,
    "a short table": lambda x: TABLE[:6][: len(x)] * 2,
    "roll": lambda x: np.roll(x, len(x) // 2, 0),
    "a value of sizes alone": lambda x: x * float(np.arange(len(x)).mean()),
    "a narrow dtype": lambda x: x.astype(np.int8) * 0 + len(x),
    "split": lambda x: np.array_split(x + 1, 2),
}


@pytest.mark.parametrize("name", PARTICULAR)
def test_code_that_depends_on_a_size_is_right_at_every_size(jit, agrees, floats, name):
    f = jit(PARTICULAR[name])
    for length in (3, 7, 1, 2, 8, 7, 4):
        agrees(f, floats(length, 4))


def row_or_sum(x, position):
    try:
        return x[position] * 2
    except IndexError:
        return x.sum(0)


@pytest.mark.parametrize("calls", [[(6, 5), (3, 5), (9, 5), (2, 5)], [(6, 5), (6, 7), (6, 2), (6, 9)]])
def test_an_index_error_that_the_function_handles_holds_for_no_other_size(jit, agrees, floats, calls):
    f = jit(row_or_sum)
    for length, position in calls:
        agrees(f, floats(length, 4), position)


def test_a_comparison_costs_a_program_for_each_outcome_and_not_for_each_value(jit, agrees, floats):
    f = jit(PARTICULAR["a branch"])
    for length in range(1, 30):
        agrees(f, floats(length))
    assert len(f.programs) == 3


def test_a_slice_of_a_table_narrows_the_range_and_a_longer_call_fails_as_numpy_does(lenient_jit, floats):
    f = lenient_jit(lambda x: x + TABLE[: len(x)])
    f(floats(2, 4)), f(floats(3, 4))
    assert ranges(f.programs[1]) == {"x.shape[0]": (1, 128)}
    with pytest.raises(ValueError, match="broadcast"):
        f(floats(129, 4))


def test_sizes_that_changed_together_share_a_name_until_they_part(jit, agrees, floats):
    f = jit(lambda x, y: x[:, None] * y)
    for n, m in [(2, 2), (3, 3), (4, 4), (5, 6), (7, 3), (9, 9)]:
        agrees(f, floats(n), floats(m))
    assert [len(program.sizes) for program in f.programs] == [0, 1, 2]


@pytest.mark.parametrize(
    ("function", "other"),
    [(lambda x, y: x[1:] + y, lambda n: n - 1), (lambda x, y: np.tile(x, 2) + y, lambda n: 2 * n)],
)
def test_names_that_an_op_relates_become_one(jit, agrees, floats, function, other):
    f = jit(function)
    for n in (3, 5, 9, 20):
        agrees(f, floats(n), floats(other(n)))
    assert [len(program.sizes) for program in f.programs] == [0, 1]


def test_a_size_of_one_still_broadcasts(jit, agrees, floats):
    f = jit(lambda x, y: x + y)
    for n, m in [(2, 2), (3, 3), (1, 4), (1, 5), (6, 1), (1, 1), (8, 8)]:
        agrees(f, floats(n), floats(m))


def test_a_size_that_must_be_a_multiple_stays_named(jit, agrees, floats):
    f = jit(lambda x: x.reshape(-1, 4).sum(1))
    for n in (8, 16, 4, 12, 400):
        agrees(f, floats(n))
    assert len(f.programs) == 2


def test_state_that_grows_is_named_like_an_argument(jit, floats):
    state = SimpleNamespace(rows=zyxc.zeros((0, 4), dtype="float32"), count=0)

    @jit
    def append(row):
        state.rows = zyxc.concat([state.rows, row[None]])
        state.count = state.rows.shape[0]

    rows = floats(20, 4)
    for row in rows:
        append(zyxc.asarray(row))
    np.testing.assert_array_equal(state.rows, rows)
    assert (type(state.count), state.count, len(append.programs)) == (int, 20, 2)


def attend_in_place(cache, keys, position):
    end = position + keys.shape[1]
    cache[1, :, position:end] = keys
    return cache[1, :, :end].sum(1) + TABLE[position:end].sum(0)


def attend_on_tensors(cache, keys, position):
    end = position + keys.shape[1]
    cache = zyxc.asarray(cache).at[1, :, position:end].set(keys)
    return cache, cache[1, :, :end].sum(1)


@pytest.mark.parametrize("attend", [attend_in_place, attend_on_tensors])
def test_a_position_becomes_a_named_size(jit, agrees, floats, attend):
    f = jit(attend)
    for length, position in [(5, 0), (1, 5), (1, 6), (1, 31), (9, 0), (4, 0)]:
        agrees(f, floats(2, 3, 32, 4), floats(3, length, 4), position)
    assert [ranges(program) for program in f.programs] == [
        {},
        {"position": (0, 31)},
        {"keys.shape[1]": (1, 32)},
    ]
    for length, position in [(3, 4), (30, 2), (2, 30)]:
        agrees(f, floats(2, 3, 32, 4), floats(3, length, 4), position)
    assert len(f.programs) == 4


def test_rows_past_the_end_of_a_cache_are_never_written_elsewhere(lenient_jit, floats):
    f = lenient_jit(attend_in_place)
    for length, position in [(2, 1), (3, 4)]:
        f(floats(2, 3, 32, 4), floats(3, length, 4), position)
    with pytest.raises(ValueError, match="broadcast"):
        f(floats(2, 3, 32, 4), floats(3, 5, 4), 30)


def test_rows_at_a_named_position_are_written_by_a_scatter_into_the_donated_array(jit, floats):
    @jit(sizes={"position": "position"})
    def f(cache, row, position):
        cache[:, position] = row

    graph = f.trace(floats(2, 32, 4), floats(2, 4), 3).to_dict()
    ops = {node["op"] for node in graph["nodes"]}
    assert "scatter" in ops
    assert not ops & {"pad", "where"}
    assert graph["inputs"][0]["donate"] == "new cache"


def test_declared_sizes_take_one_program_from_the_first_call(jit, agrees, floats):
    length = zyxc.Size("length", min=0, max=512, typical=128)
    f = jit(lambda x, w: (x @ w).sum(1), sizes={"x": ("batch", length, None)})
    for batch, n in [(1, 1), (3, 0), (2, 512), (8, 5)]:
        agrees(f, floats(batch, n, 2) / 100, floats(2, 3))
    [program] = f.programs
    assert (ranges(program)["length"], program.sizes["length"].typical) == ((0, 512), 128)
    assert program.inputs[0].shape == ("batch", "length", 2)


def test_a_declaration_for_a_container_holds_for_its_arrays(jit, agrees, floats):
    f = jit(lambda w, pair: pair[0] * pair[1] * w, sizes=(None, ("n",)))
    for n in (2, 0, 5):
        agrees(f, floats(1), [floats(n), floats(n)])
    assert [list(program.sizes) for program in f.programs] == [["n"], []]


def test_a_traced_graph_keeps_its_declared_sizes(jit, floats):
    graph = jit(lambda x: x.sum(0) / len(x), sizes=(("n", None),)).trace(floats(3, 2))
    x = floats(9, 2)
    result = zyxc.compile(graph.to_dict(), budget=0)({"x": x})
    np.testing.assert_allclose(result["output0"], x.mean(0), rtol=1e-5)


@pytest.mark.parametrize("sizes", [False, {"x": (None,)}])
def test_sizes_can_be_kept_fixed(jit, agrees, floats, sizes):
    f = jit(lambda x: x + 1, sizes=sizes)
    for n in (2, 3, 4):
        agrees(f, floats(n))
    assert [program.sizes for program in f.programs] == [{}, {}, {}]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ((9,), (9,), r"size 'n' \(from 2 to 8\) is 9 in x of shape \(9,\), which is out of range"),
        ((3,), (4,), r"size 'n' \(from 2 to 8\) is 3 in x of shape \(3,\), but 4 in y of shape \(4,\)"),
        ((3, 3), (3,), r"sizes gives x 1 axis, but its shape is \(3, 3\)"),
    ],
)
def test_a_call_that_breaks_a_declaration_is_told_the_size_the_inputs_and_the_range(
    jit, floats, x, y, message
):
    f = jit(lambda x, y: x + y, sizes=((zyxc.Size("n", min=2, max=8),), ("n",)))
    f(floats(2), floats(2))
    with pytest.raises(zyxc.Error, match=message):
        f(floats(*x), floats(*y))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: "n", "must be a dict, a tuple or False"),
        (lambda: {"z": ("n",)}, "'z', which is no parameter"),
        (lambda: {"x": (3,)}, "a name, a zyxc.Size or None, not 3"),
        (lambda: {"x": (zyxc.Size("n", max=3), zyxc.Size("n", max=4))}, "declared twice"),
        (lambda: zyxc.Size("n", min=5, max=4), "min <= typical <= max"),
        (lambda: zyxc.Size("n", max=4.0), "must be integers"),
    ],
)
def test_a_bad_declaration_raises_at_once(declare, message):
    with pytest.raises(zyxc.Error, match=message):
        zyxc.jit(lambda x: x, sizes=declare())
