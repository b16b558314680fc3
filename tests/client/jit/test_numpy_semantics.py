"""What NumPy does beside computing values: subclasses of arrays, `errstate`, views, and errors of unused results."""

import warnings

import numpy as np
import pytest

X = np.array([1.0, 50.0, 3.0])
SQUARE = np.arange(9.0).reshape(3, 3)


def masked():
    return np.ma.array([1, 1, 1], mask=[0, 1, 0])


class Doubling(np.ndarray):
    def __array_wrap__(self, array, context=None, return_scalar=False):
        return np.asarray(array) * 2


class Senior:
    __array_priority__ = 100

    def __array__(self, dtype=None, copy=None):
        return np.ones(3)

    def __rmul__(self, other):
        return other - 7


def store(x):
    y = x.copy()
    y *= masked()
    return y


OTHER_ARRAYS = {
    "masked": lambda x: (x * masked()).sum(),
    "masked first": lambda x: (masked() * x).sum(),
    "masked ufunc": lambda x: np.add(x, masked()).mean(),
    "masked constant": lambda x: x * (np.ones(3) * masked()).sum(),
    "masked in place": store,
    "masked where": lambda x: np.ma.masked_where(x > 10, x).sum(),
    "matrix": lambda x: x * np.asmatrix(SQUARE.tolist()),
    "subclass": lambda x: x + np.array(range(3)).view(Doubling),
    "priority": lambda x: x * Senior(),
}


@pytest.mark.parametrize("name", OTHER_ARRAYS)
def test_other_kinds_of_array_keep_their_meaning(name, lenient_jit, agrees):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PendingDeprecationWarning)
        with pytest.warns(RuntimeWarning, match="runs uncompiled"):
            agrees(lenient_jit(OTHER_ARRAYS[name]), X)


class Overriding:
    def __array_ufunc__(self, ufunc, method, array, other):
        return array + isinstance(array, np.ndarray)


def test_an_operand_that_overrides_ufuncs_is_given_an_array(jit, agrees):
    agrees(jit(lambda x: x * Overriding()), X)


def raising(x):
    with np.errstate(divide="raise"):
        return 1 / x


def setting(x):
    old = np.seterr(divide="raise")
    result = 1 / x
    np.seterr(**old)
    return result


@pytest.mark.parametrize("function", [raising, setting])
def test_errstate_inside_the_function_raises(function, lenient_jit, agrees):
    jitted, before = lenient_jit(function), np.geterr()
    with pytest.warns(RuntimeWarning, match="np.errstate has divide='raise'"):
        agrees(jitted, X)
    assert np.geterr() == before
    with np.errstate(), pytest.raises(FloatingPointError, match="divide by zero"):
        jitted(X * 0)


def test_errstate_around_a_call_that_was_compiled_acts(lenient_jit):
    jitted, errors = lenient_jit(lambda x: 1 / x), []
    jitted(X)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        jitted(X * 0)
    with np.errstate(all="call", call=lambda *error: errors.append(error)), pytest.warns(match="errstate"):
        jitted(X * 0), jitted(X), jitted(X * 0)
    with np.errstate(divide="ignore"):
        assert np.isinf(jitted(X * 0)).all()
    assert len(errors) == 2 and len(jitted.programs) == 1


def test_errors_that_the_function_ignores_compile_under_any_errstate(jit, agrees):
    @jit
    def f(x):
        with np.errstate(all="ignore"):
            return 1 / x

    with np.errstate(all="raise"):
        agrees(f, X * 0)


def test_a_setting_that_the_function_leaves_changed_is_changed_by_each_call(lenient_jit):
    jitted = lenient_jit(lambda x: np.seterr(over="ignore") and x + 1)
    with pytest.warns(RuntimeWarning, match="NumPy's settings"):
        for _ in range(2):
            with np.errstate(over="warn"):
                jitted(X)
                assert np.geterr()["over"] == "ignore"


@pytest.mark.parametrize(
    "unused", [lambda x, i: x[i], np.take, lambda x, i: x.copy().__setitem__(i, 0), lambda x, i: x[i][:0]]
)
def test_an_index_is_checked_though_its_result_is_unused(unused, jit, alike):
    jitted = jit(lambda x, i: (unused(x, i), x + 1)[1])
    alike(jitted(X, np.array([2])), X + 1)
    with pytest.raises(IndexError):
        jitted(X, np.array([3]))


def test_a_function_may_handle_the_error_of_an_unused_index(jit, agrees):
    @jit
    def f(x, i):
        try:
            x[i]
        except IndexError:
            return -x
        return x + 1

    for index in (0, 3):
        agrees(f, X, np.array([index]))


VIEWS = {
    "before its base": lambda x: ((y := x + 1)[0], y),
    "two of one": lambda x: ((y := x + 1)[:2], y[1:].T),
    "of a constant": lambda x: ((y := np.ones((3, 3)))[0], y),
    "broadcast": lambda x: (np.broadcast_to(x, (2, 3, 3)),),
    "several": lambda x: np.broadcast_arrays(x, x[0]),
    "diagonal": lambda x: (np.diag(x), x.diagonal()[1:], np.einsum("ii->i", x), np.diag(x[0])),
    "flips": lambda x: (np.flipud(x), np.rot90(x), np.atleast_3d(x)),
    "of a result": lambda x: (np.fliplr(y := x + 1), y),
    "reshape": lambda x: (x[:, :2].reshape(3, 2, 1), x.T.ravel()),
    "windows": lambda x: (np.lib.stride_tricks.sliding_window_view(x[0], 2),),
    "at a computed index": lambda x: (x[x[0].argmax()],),
    "none": lambda x: (np.einsum("ij->i", x), x[[0]], x + 0, x + 0),
}


@pytest.mark.parametrize("name", VIEWS)
def test_results_share_memory_where_numpys_do(name, jit, alike):
    def sharing(function, x):
        arrays = [x, *function(x)]
        return arrays, [[np.shares_memory(a, b) for a in arrays] for b in arrays]

    jitted = jit(VIEWS[name])
    for x in (SQUARE, SQUARE * 2):
        alike(sharing(jitted, x), sharing(VIEWS[name], x))
