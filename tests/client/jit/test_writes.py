"""NumPy's in-place idioms, views and donation."""

import numpy as np
import pytest

import zyxc


def on_a_temporary(x, y):
    z = x * 2
    alias = z
    z += 1
    z[0] = 1
    z[1:, ::2] *= y[1:, ::2]
    return alias


def on_arguments(x, y):
    x -= 0.1 * y
    y[...] = x[::-1]
    return x


def through_views(x, y):
    row, column = x[1], x.T[2]
    row += 10
    x.reshape(2, 6)[0, 3:] = 7
    np.moveaxis(np.expand_dims(y, 0), 0, 2)[..., 0][2] = row
    left, right = np.split(y, 2, axis=1)
    left *= right
    np.flip(x, 1)[0, 0] = 3
    return column * 1


def with_out(x, y):
    np.add(x, y, out=x)
    np.multiply(x, 2, y, where=x > 0)
    total = np.empty(4, np.float32)
    np.sum(x, axis=0, out=total)
    np.copyto(x[0], total)
    return np.exp(total, out=total)


def on_new_arrays(x, y):
    table, total = np.zeros((3, 4)), np.zeros(4, np.float32)
    table[0, 0] = 5
    view = table[2]
    for n in range(1, 3):
        table[n] = x[n] * n
        total += y[n]
    return table, total, view + 1


def with_masks_and_indices(x, y):
    x[x < 0] = 0
    y[[0, 2], [1, 3]] = 9
    y[np.arange(3), x.argmax(1)] -= 1
    np.add.at(x, [0, 0, 1], y)


def on_overlapping_slices(x, y):
    x[1:] += x[:-1]
    y[0], y[1] = y[1], y[0]


def on_scalars(x, y):
    first = kept = x[0, 0]
    first += 1
    x[0, 0] = 5
    return first, kept


def on_copies(x, y):
    for copy in (x.copy(), x.flatten(), x[[0, 1]], x.astype(np.float32), np.array(x), (x + y).T.reshape(-1)):
        copy += 1
    np.asarray(y).fill(2)
    x.sort(axis=1)
    return copy


def with_casts(x, y):
    whole = np.zeros(4, np.int32)
    whole[:] = x[0] * 10
    whole[0] = 2.7
    y += whole.astype(np.float64)
    return whole


@pytest.mark.parametrize(
    "function",
    [
        *(on_a_temporary, on_arguments, through_views, with_out, on_new_arrays, with_masks_and_indices),
        *(on_overlapping_slices, on_scalars, on_copies, with_casts),
    ],
)
def test_writes_have_the_effects_of_the_plain_function(function, jit, agrees, floats):
    jitted = jit(function)
    for _ in range(2):
        agrees(jitted, floats(3, 4), floats(3, 4))
    assert len(jitted.programs) == 1


def test_a_write_reaches_an_argument_that_is_not_contiguous(jit, alike, floats):
    ours = floats(6, 4)
    theirs, y = ours.copy(), floats(3, 4)
    jit(on_arguments)(ours[::2], y.copy())
    on_arguments(theirs[::2], y)
    alike(ours, theirs)


def test_whether_a_reshape_is_a_view_follows_the_arguments_layout(lenient_jit, alike, floats):
    @lenient_jit
    def clear_first(x):
        x.reshape(-1)[0] = 0

    x = floats(3, 3)
    clear_first(x)
    assert x[0, 0] == 0
    x = floats(3, 3)
    with pytest.warns(RuntimeWarning, match="may be a view"):
        clear_first(x.T)
    assert x[0, 0] != 0


def test_a_row_picked_by_a_traced_index_is_a_view(lenient_jit, agrees, floats):
    @lenient_jit
    def clear_best(x):
        row = x[x[:, 0].argmax()]
        row *= 0

    with pytest.warns(RuntimeWarning, match="may be a view"):
        agrees(clear_best, floats(3, 4))


def test_a_write_to_the_same_array_under_two_names_is_seen_by_both(jit, alike, floats):
    jitted = jit(on_arguments)
    ours = floats(3, 4)
    theirs = ours.copy()
    jitted(floats(3, 4), floats(3, 4))
    alike(jitted(ours, ours), on_arguments(theirs, theirs))


def test_a_write_to_overlapping_arguments_falls_back(lenient_jit, alike, floats):
    jitted = lenient_jit(on_arguments)
    ours = floats(4, 4)
    theirs = ours.copy()
    jitted(floats(3, 4), floats(3, 4))
    with pytest.warns(RuntimeWarning, match="writes to [xy], which overlaps"):
        jitted(ours[1:], ours[:-1])
    on_arguments(theirs[1:], theirs[:-1])
    alike(ours, theirs)


def test_writes_that_numpy_rejects_are_rejected(lenient_jit, floats):
    @lenient_jit
    def halve(x):
        x *= 0.5

    read_only = floats(3)
    read_only.flags.writeable = False
    halve(floats(3))
    with pytest.raises(ValueError, match="read-only"):
        halve(read_only)
    with pytest.raises(TypeError, match="Cannot cast"):
        halve(np.arange(3))


def test_tracing_writes_nothing(jit, floats):
    x, y = floats(3, 4), floats(3, 4)
    before = x.copy()
    jit(on_arguments).trace(x, y)
    np.testing.assert_array_equal(x, before)


def test_a_donated_array_becomes_the_result(jit, alike, floats):
    step = jit(lambda params, g: {"w": params["w"] - 0.5 * g[::-1]}, donate_argnums=0)
    w, g = floats(8), floats(8)
    expected = w - g[::-1]
    assert step(step({"w": w}, g), g)["w"] is w
    alike(w, expected)


def test_a_donated_array_that_another_argument_overlaps_is_left_alone(jit, alike, floats):
    step = jit(lambda w, g: w - g, donate_argnums=0)
    w = floats(8)
    before = w.copy()
    alike(step(w, w[::-1]), before - before[::-1])
    alike(w, before)


def test_a_donated_tensor_gives_its_memory_and_has_no_value_afterwards(jit, floats):
    step = jit(lambda w: w + 1, donate_argnums=0)
    w = step(zyxc.asarray(np.zeros(8)))
    address = w.numpy().ctypes.data
    new = step(w)
    assert new.numpy().ctypes.data == address and new.tolist() == [2] * 8
    with pytest.raises(zyxc.Error, match="donated"):
        w.numpy()


@pytest.mark.parametrize("n", [0, 1, 2])
def test_a_write_reaches_an_argument_that_numpy_returned_as_it_is(n, jit, agrees, floats):
    @jit
    def double(x, y):
        for result in (np.diff(x, n=n), np.linalg.matrix_power(y, n + 1)):
            result *= 2

    agrees(double, floats(4), floats(2, 2))
