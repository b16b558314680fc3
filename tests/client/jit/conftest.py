"""Every test of jit has the plain function as its oracle, and no warning goes unnoticed."""

import copy
import functools
import warnings

import numpy as np
import pytest

import zyxc


@pytest.fixture(autouse=True)
def warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


@pytest.fixture
def jit():
    """A jit that must compile."""
    return functools.partial(zyxc.jit, budget=0, fallback=False)


@pytest.fixture
def lenient_jit():
    return functools.partial(zyxc.jit, budget=0)


@pytest.fixture
def floats():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.normal(size=shape).astype(np.float32)


def assert_alike(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray | np.generic | zyxc.Tensor):
        np.testing.assert_allclose(
            np.asarray(actual), np.asarray(expected), rtol=1e-5, atol=1e-6, strict=True
        )
    elif isinstance(expected, dict):
        assert_alike(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif hasattr(expected, "__dict__"):
        assert_alike(vars(actual), vars(expected))
    else:
        assert actual == expected


@pytest.fixture
def alike():
    return assert_alike


@pytest.fixture
def agrees():
    """Calls a jitted function and its plain one on copies of the arguments, and compares results and arguments."""

    def check(jitted, *args, **kwargs):
        ours, theirs = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
        assert_alike(jitted(*ours[0], **ours[1]), jitted.__wrapped__(*theirs[0], **theirs[1]))
        assert_alike(ours, theirs)

    return check
