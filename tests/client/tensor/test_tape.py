"""Tapes: what they compile, what they keep, and their gradients."""

import gc
import math
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import zyxc
from zyxc._tensor.trace import lower, walk
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.reference import evaluate

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(30, 3)), RANDOM.normal(size=3)


def tape():
    return zyxc.Tape(budget=0)


def slope(w):
    return 2 * X.T @ (X @ w) / len(X)


def loss_of(x, w):
    return zyxc.mean((x @ w) ** 2)


def test_a_schedule_costs_two_compiles_and_sends_no_data(work):
    x, w, expected = zyxc.asarray(X), zyxc.asarray(W), W
    for step in range(1, 140):
        rate, decay = 0.1 / step, 1 if step < 100 else 0.5
        with tape() as t:
            loss = loss_of(x, w)
            [dw] = t.gradient(loss, [w])
            w = w * decay - rate * dw / step
            t.realize(loss, w)
        expected = expected * decay - rate * slope(expected) / step
    assert_allclose(w, expected)
    assert work == {"searched": 2, "runs": 139}
    nodes = [node for graph in work.graphs for node in graph.nodes]
    assert all(node.type.shape == () for node in nodes if node.op is prims.CONSTANT)
    assert "pow" not in {node.op.name for node in nodes}


@pytest.mark.parametrize(
    ("function", "dtype", "numbers"),
    [
        (lambda x, n: x * n, "float16", [0.0, -0.0, 1, 0.1, 1e9, math.nan, True]),
        (lambda x, n: x**n, "float32", [2, 3, 0.5, -1, 1, 0]),
        (lambda x, n: x / n, "int8", [1, 300, -2.5]),
        (lambda x, n: x + n, "uint64", [1, 2**64 - 1, 0]),
        (lambda x, n: x >= n, "uint8", [1, 2, 256, -1, 1.5, 255]),
        (lambda x, n: np.clip(x, None, n), "int8", [1, 1000, 2, 0.5]),
        (lambda x, n: np.where(x > 1, n, x), "float32", [1, 2.5, -math.inf]),
    ],
)
def test_a_number_means_the_same_as_a_constant_and_as_an_input(function, dtype, numbers):
    array = np.array([-0.0, 1, 2, 4] + [-np.inf] * ("float" in dtype)).astype(dtype)
    for number in numbers:
        with tape(), np.errstate(all="ignore"):
            result, expected = function(zyxc.asarray(array), number), function(array, number)
        assert_array_equal(result.numpy(), expected, strict=True)
        assert_array_equal(np.signbit(result.numpy()[expected == 0]), np.signbit(expected[expected == 0]))


def test_leaving_realises_what_is_referenced_unless_realize_was_called(work):
    x = zyxc.asarray(X)
    with tape():
        a, b = x + 1, (x * 2).sum()
        x - 1
    assert (work["runs"], len(work.graphs[0].outputs)) == (1, 2)
    a.numpy(), b.numpy()
    with tape() as t:
        a, b = x + 1, (x * 2).sum()
        t.realize({"a": a, "step": 1})
    assert (work["runs"], len(work.graphs[1].outputs)) == (2, 1)
    assert_allclose(b, 2 * X.sum())
    assert work["runs"] == 3


def test_a_gradient_is_right_whatever_was_read_or_realised_before():
    x, w = zyxc.asarray(X), zyxc.asarray(W)
    with tape() as t:
        scaled = w * 1
        h = x @ scaled
        t.realize(h)
        loss = zyxc.mean(h**2)
        assert float(loss) > 0
        found = t.gradient(loss, {"w": w, "scaled": scaled, "h": h, "loss": loss, "unused": w + 1})
    del t
    assert_allclose(found["w"], slope(W))
    assert_allclose(found["scaled"], slope(W))
    assert_allclose(found["h"], 2 * X @ W / len(X))
    assert (found["loss"].item(), found["unused"].tolist()) == (1, [0, 0, 0])


def test_equal_tensors_have_gradients_of_their_own():
    w = zyxc.asarray(W)
    with tape() as t:
        a, b, c = w * 2, w * 2, w.copy()
        found = t.gradient((a + 3 * b + 5 * c + zyxc.stop_gradient(a)).sum(), (a, b, c, w))
    assert [x[0].item() for x in found] == [1, 3, 5, 13]


def test_a_gradient_can_be_read_and_then_differentiated_row_by_row():
    x, w = zyxc.asarray(X), zyxc.asarray(W)
    with tape() as t:
        dw = t.gradient(loss_of(x, w), w)
        t.realize(dw)
        rows = [t.gradient(dw @ row, w).numpy() for row in np.tile(np.eye(3), (10, 1))]
    assert_allclose(rows[-3:], 2 * X.T @ X / len(X))


def test_a_gradient_may_be_asked_after_the_block_and_one_pass_gives_all(work):
    x, w = zyxc.asarray(X), zyxc.asarray(W)
    with tape() as t:
        loss = loss_of(x, w)
    dx, dw = t.gradient(loss, [x, w])
    assert_allclose(dw, slope(W))
    assert_allclose(dx, 2 * np.outer(X @ W, W) / len(X))
    assert work["runs"] == 2
    with pytest.raises(ValueError, match="not computed within the tape"):
        t.gradient(loss * 2, w)


def test_what_came_before_the_tape_is_a_constant_to_it():
    w = zyxc.asarray(W)
    with tape() as first:
        double = w * 2
        first.realize()
    with tape() as second:
        assert_allclose(second.gradient((double * w).sum(), w), 2 * W)


def test_nested_tapes_give_higher_derivatives():
    x = zyxc.asarray(3.0)
    with tape() as outer:
        with tape() as inner:
            first = inner.gradient(x**4, x)
        del inner
        assert (first.item(), outer.gradient(first, x).item()) == (108, 108)


@pytest.mark.parametrize("steps", [5, 40])
def test_a_gradient_through_realised_updates_is_right_or_refused(steps):
    start = w = zyxc.asarray(1.0)
    with tape() as t:
        for _ in range(steps):
            w = w - 0.25 * t.gradient(w * w, w)
            t.realize(w)
        if steps == 5:
            assert t.gradient(w, start).item() == 0.5**5
        else:
            with pytest.raises(ValueError, match="more realised training steps than a tape remembers"):
                t.gradient(w, start)


def test_bad_requests_for_gradients_are_named():
    w, count = zyxc.asarray(W), zyxc.asarray(2)
    with tape() as t:
        for output, wrt, words in (
            (w * 2, w, "scalar"),
            (w.sum(), count, "int64"),
            (w.sum(), [W], "ndarray"),
        ):
            with pytest.raises(TypeError, match=words):
                t.gradient(output, wrt)
        t.realize()
    with pytest.raises(ValueError, match="records once"), t:
        pass


def test_a_tape_left_by_an_exception_leaves_all_usable(work):
    w = zyxc.asarray(W)
    with pytest.raises(KeyError), tape():
        kept = w + 1
        raise KeyError
    with pytest.raises(IndexError), tape():
        spoiled = zyxc.take(w, [7])
    assert_allclose(w * 2, W * 2)
    assert work["greedy"] == 1
    assert_allclose(kept, W + 1)
    with pytest.raises(IndexError):
        spoiled.numpy()


def test_tapes_in_different_threads_do_not_meet():
    w, barrier = zyxc.asarray(W), threading.Barrier(3, timeout=60)

    def differentiate(power):
        with tape() as t:
            y = w**power
            barrier.wait()
            barrier.wait()
            return t.gradient(y.sum(), w)

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(differentiate, power) for power in (2, 3)]
        barrier.wait()
        assert (w + 1)._node.scope is None
        barrier.wait()
    assert_allclose([future.result().numpy() for future in futures], [2 * W, 3 * W**2])


def test_freeze_replays_a_step_without_tracing(work):
    x, w = zyxc.asarray(X), zyxc.asarray(W)
    with tape() as t:
        loss = loss_of(x, w)
        float(loss)
        step = t.freeze([{"w": w}], {"loss": loss, "w": w - 0.1 * t.gradient(loss, w)})
    state, expected = {"w": W}, W
    for _ in range(3):
        result = step(state)
        assert_allclose(result["loss"], np.mean((X @ expected) ** 2))
        state, expected = {"w": result["w"]}, expected - 0.1 * slope(expected)
    assert_allclose(state["w"], expected)
    assert work == {"searched": 2, "runs": 4}
    assert_allclose(zyxc.grad(lambda w: step({"w": w})["loss"])(expected), slope(expected))
    with pytest.raises(ValueError, match=r"frozen as float64\[3\], not float64\[30, 3\]"):
        step({"w": x})
    with pytest.raises(TypeError, match="not those that were frozen"):
        step(w, w)


def test_a_chain_of_100000_ops_is_built_differentiated_and_freed():
    x = zyxc.asarray(1.0)
    with tape() as t:
        y = x + 0
        first = weakref.ref(y._node)
        for _ in range(100_001):
            y = -y
        roots = [t.gradient(y, x)._node]
        t.realize()
    graph, leaves, _ = lower(walk(roots), roots, hides=True)
    assert evaluate(graph, [leaf.data for leaf in leaves]) == [-1]
    del y, roots
    assert first() is None


def train(steps, one_tape, ask):
    """Gradient descent with momentum and a running total, of which `ask` may leave any part lazy."""
    x, w = zyxc.asarray(X), zyxc.asarray(W)
    velocity, total = zyxc.zeros_like(w), 0
    expected, expected_velocity, expected_total = W, 0, 0

    def step(t):
        nonlocal w, velocity, total
        loss = loss_of(x, w)
        velocity = 0.5 * velocity + t.gradient(loss, w)
        total = total + abs(w).max()
        w = w - 1e-5 * velocity
        ask(t, loss, w, velocity, total)

    def each_step():
        if one_tape:
            with tape() as t:
                yield from (step(t) for _ in range(steps))
        else:
            for _ in range(steps):
                with tape() as t:
                    yield step(t)

    for _ in each_step():
        expected_total += abs(expected).max()
        expected_velocity = 0.5 * expected_velocity + slope(expected)
        expected = expected - 1e-5 * expected_velocity
        yield
    assert_allclose([*w.tolist(), total.item()], [*expected, expected_total])


ASKS = {
    "all": lambda t, *tensors: t.realize(*tensors),
    "weights": lambda t, loss, w, *rest: t.realize(w),
    "a read": lambda t, loss, *rest: (t.realize(), float(loss)),
}


@pytest.mark.parametrize("one_tape", [False, True])
@pytest.mark.parametrize(("ask", "steps"), [("all", 10_000), ("weights", 1200), ("a read", 1200)])
def test_memory_is_flat_over_training_steps(work, ask, steps, one_tape):
    objects = []
    for step, _ in enumerate(train(steps, one_tape, ASKS[ask]), 1):
        if step == steps - 800:
            tracemalloc.start()
        if step in (steps % 320 + 320, steps - 640, steps):
            gc.collect()
            objects.append((len(gc.get_objects()), tracemalloc.get_traced_memory()[0], len(work.graphs)))
    tracemalloc.stop()
    assert objects[-1][0] - objects[0][0] < 200
    assert objects[-1][1] - objects[-2][1] < 20_000
    assert objects[-1][2] == objects[0][2], "a late step was compiled"
