"""Traces that differ only in sizes share a plan, and a wrong guess about a size never reaches a result."""

import numpy as np
import pytest

import zyxc

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(128, 4))


def on_tape(function, *arrays):
    with zyxc.Tape(budget=0) as tape:
        result = function(zyxc, *map(zyxc.asarray, arrays))
        tape.realize(result)
    np.testing.assert_allclose(result, function(np, *arrays), rtol=1e-9, atol=1e-12, strict=True)


@pytest.mark.parametrize("lengths", [range(100), range(1, 101), RANDOM.permutation(100).tolist()])
def test_a_hundred_lengths_and_their_gradients_cost_at_most_three_compiles(work, lengths):
    w = RANDOM.normal(size=(4, 3))
    for length in lengths:
        x = RANDOM.normal(size=(2, length, 4))
        with zyxc.Tape(budget=0) as tape:
            weights = zyxc.asarray(w)
            rows = (zyxc.asarray(x) + TABLE[:length]).reshape(2 * length, 4)
            gradient = tape.gradient(zyxc.sum((rows @ weights) ** 2) / (length + 1), weights)
            tape.realize(gradient)
        rows = (x + TABLE[:length]).reshape(-1, 4)
        np.testing.assert_allclose(gradient, 2 * rows.T @ rows @ w / (length + 1), rtol=1e-9)
    assert work["searched"] <= 3


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: (x * 2).reshape(x.shape[0] * x.shape[1]) + xp.arange(x.size),
        lambda xp, x: (x * 2)[:, 1 : x.shape[1] - 1],
        lambda xp, x: (x * 2)[:, : x.shape[1] // 2],
        lambda xp, x: xp.tril(xp.ones((x.shape[1], x.shape[1]))) @ x.T,
    ],
)
def test_sizes_that_follow_from_a_batch_and_a_length_are_found(work, function):
    for shape in [(2, 5), (3, 12), (7, 4), (1, 33), (4, 9)]:
        on_tape(function, RANDOM.normal(size=shape))
    assert work["searched"] == 2


def test_a_bound_that_only_seemed_to_follow_the_length_is_not_taken_to(work):
    for length, bound in [(3, 2), (5, 4), (9, 8), (9, 3), (6, 6), (4, 7), (8, 0)]:
        on_tape(lambda xp, x, bound=bound: (x * 2)[:bound].sum(), RANDOM.normal(size=length))


def test_sizes_of_one_broadcast_and_squeeze_as_they_did_when_recorded(work):
    for n, m in [(2, 2), (3, 3), (1, 4), (5, 1), (1, 1), (6, 6)]:
        on_tape(lambda xp, x, y: x + y, RANDOM.normal(size=n), RANDOM.normal(size=m))
        on_tape(lambda xp, x: xp.squeeze(x * 2), RANDOM.normal(size=(n, m)))


def test_eager_mode_stops_building_kernels_for_a_length_that_keeps_changing(work):
    for length in range(1, 41):
        x = RANDOM.normal(size=(length, 4))
        np.testing.assert_allclose((zyxc.asarray(x) * 2).sum(0), (x * 2).sum(0), rtol=1e-9)
    assert work["greedy"] == 6
