"""What a function reaches other than through its arguments, and what it changes there."""

import gc
import sys
import threading
import types

import numpy as np
import pytest

import zyxc

W = np.ones((3, 3), np.float32)
SCALE = 2
calls = 0


def helper(x):
    return x @ (W * 2) * SCALE


def count(x):
    global calls, W
    calls += 1
    W = W + x.sum()
    return x * calls


def test_a_global_in_a_helper_is_read_afresh(jit, alike, floats, monkeypatch):
    jitted, x = jit(lambda x: helper(x) + 1), floats(2, 3)
    for _ in range(2):
        monkeypatch.setitem(globals(), "W", floats(3, 3))
        alike(jitted(x), helper(x) + 1)
        W[0] = 5
        alike(jitted(x), helper(x) + 1)
    assert len(jitted.programs) == 1
    monkeypatch.setitem(globals(), "SCALE", 3)
    alike(jitted(x), helper(x) + 1)
    monkeypatch.setitem(globals(), "helper", lambda x: x)
    alike(jitted(x), x + 1)


class Slotted:
    __slots__ = ("w",)


class Base:
    @property
    def doubled(self):
        return self.w * 2


class Derived(Base):
    pass


def in_a_closure(w):
    def rebind(new):
        nonlocal w
        w = new

    return lambda x: x * w, rebind


def in_a_default(w):
    def f(x, w=w):
        return x * w

    return f, lambda new: setattr(f, "__defaults__", (new,))


def in_a_module(w):
    module = types.ModuleType("settings")
    module.w = w
    return lambda x: x * module.w, lambda new: setattr(module, "w", new)


def in_containers(w):
    tree = {"layers": [(w, "relu")]}
    return lambda x: x * tree["layers"][0][0], lambda new: tree.update(layers=[(new, "relu")])


def in_slots(w):
    owner = Slotted()
    owner.w = w
    return lambda x: x * owner.w, lambda new: setattr(owner, "w", new)


def behind_a_property(w):
    owner = Derived()
    owner.w = w
    return lambda x: x * owner.doubled / 2, lambda new: setattr(owner, "w", new)


def in_a_class(w):
    kind = type("Holder", (), {"w": w})
    owner = kind()
    return lambda x: x * owner.w, lambda new: setattr(kind, "w", new)


def in_a_key(w):
    owner = Derived()
    owner.w = w
    owners = {owner}
    return lambda x: x * next(iter(owners)).w, lambda new: setattr(owner, "w", new)


def under_a_computed_name(w):
    owner = types.SimpleNamespace(w0=w)
    return lambda x: x * getattr(owner, f"w{x.ndim - 1}"), lambda new: setattr(owner, "w0", new)


def in_a_bound_method(w):
    methods = [w.__mul__]
    return lambda x: methods[0](x), lambda new: methods.__setitem__(0, new.__mul__)


@pytest.mark.parametrize(
    "make",
    [
        *(in_a_closure, in_a_default, in_a_module, in_containers, in_slots, behind_a_property, in_a_class),
        *(in_a_key, under_a_computed_name, in_a_bound_method),
    ],
)
def test_an_array_is_read_afresh_whether_changed_in_place_or_rebound(make, jit, alike, floats):
    w, x = floats(3), floats(3)
    function, rebind = make(w)
    jitted = jit(function)
    alike(jitted(x), x * w)
    w += 1
    alike(jitted(x), x * w)
    rebind(w := floats(3))
    alike(jitted(x), x * w)
    alike(function(x), x * w)
    assert len(jitted.programs) == 1


def test_a_module_that_the_function_imports_is_followed(jit, alike, floats, monkeypatch):
    module = types.ModuleType("jit_test_weights")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    @jit
    def f(x):
        from jit_test_weights import w

        return x * w

    for _ in range(2):
        module.w = floats(3)
        alike(f(x := floats(3)), x * module.w)


def test_globals_that_the_function_assigns_change_once_in_each_call(jit, alike, monkeypatch):
    monkeypatch.setitem(globals(), "calls", 0)
    monkeypatch.setitem(globals(), "W", np.zeros(2, np.float32))
    jitted, x = jit(count), np.ones(3, np.float32)
    for n in range(1, 21):
        alike(jitted(x), x * n)
        alike((calls, W), (n, np.full(2, 3 * n, np.float32)))
    assert len(jitted.programs) == 2


class Momentum:
    def __init__(self, w):
        self.params, self.steps, self.history = {"w": w}, 0, []

    def step(self, g):
        if not hasattr(self, "velocity"):
            self.velocity = np.zeros_like(g)
        self.steps += 1
        self.velocity *= 0.9
        self.velocity += g
        self.params["w"] = self.params["w"] - self.velocity / self.steps
        self.params["last"] = [g.sum(), self.steps]
        self.params.pop("absent", None)


def test_attributes_and_containers_end_as_plain_calls_leave_them(jit, alike, floats):
    w = floats(4)
    ours, theirs = Momentum(w), Momentum(w)
    step = jit(ours.step)
    for n in range(30):
        step(g := floats(4))
        theirs.step(g)
        for each in (ours, theirs):
            each.history.append(n)  # The function never looks at it.
        alike(ours, theirs)
    assert len(step.programs) <= 3


def test_state_is_restored_when_the_function_raises(lenient_jit, floats):
    state = {"w": (w := floats(3)), "log": []}

    @lenient_jit
    def f(x):
        state["log"].append("called")
        state["w"] += x
        raise KeyError("on purpose")

    x, before = floats(3), w.copy()
    with pytest.raises(KeyError, match="on purpose"):
        f(x)
    assert state["w"] is w and state["log"] == ["called"]
    np.testing.assert_array_equal(w, before + x)


def test_another_thread_sees_real_values_while_a_function_is_traced(jit, alike, floats):
    state = types.SimpleNamespace(array=floats(3), tensor=zyxc.asarray(floats(3)))
    expected = state.array * 2 + np.zeros(3), state.array.tolist(), (state.tensor + 1).tolist()
    tracing, looked, seen = threading.Lock(), threading.Lock(), []

    def look():
        with tracing:
            try:
                seen.append(
                    (state.array * 2 + np.zeros(3), state.array.tolist(), (state.tensor + 1).tolist())
                )
            finally:
                looked.release()

    @jit
    def f(x):
        state.array += x
        tracing.release()
        with looked:
            return state.tensor * state.array

    tracing.acquire(), looked.acquire()
    thread = threading.Thread(target=look)
    thread.start()
    result = f(floats(3))
    thread.join()
    alike(seen, [expected])
    alike(result, state.tensor * state.array)


def make_training(width=8):
    zyxc.random.seed(0)
    model = zyxc.nn.Sequential(zyxc.nn.Linear(4, width), zyxc.nn.Dropout(0.25), zyxc.nn.Linear(width, 1))
    optimizer = zyxc.optim.Adam(model, lr=0.01)

    def step(x, y):
        with zyxc.Tape(budget=0) as tape:
            loss = zyxc.mean((model(x) - y) ** 2)
            optimizer.step(tape.gradient(loss, model.parameters()))
        return loss

    return model, step


def test_a_training_step_with_dropout_is_one_program_and_follows_the_tape(jit, alike, floats):
    x, y = floats(16, 4), floats(16, 1)
    model, step = make_training()
    expected = [step(x, y) for _ in range(5)], model.state_dict()
    model, step = make_training()
    jitted = jit(step)
    alike(([jitted(x, y) for _ in range(5)], model.state_dict()), expected)
    assert len(jitted.programs) == 1


def test_draws_of_zyxc_random_differ_between_calls_and_repeat_under_a_seed(jit):
    def draw():
        return zyxc.random.uniform(4)

    zyxc.random.seed(3)
    expected = [draw().tolist() for _ in range(3)]
    zyxc.random.seed(3)
    jitted = jit(draw)
    assert [jitted().tolist() for _ in range(3)] == expected


@pytest.fixture
def alone(monkeypatch):
    """Idle threads of other tests would turn the donation of state off."""
    monkeypatch.setattr(threading, "active_count", lambda: 1)


@pytest.mark.parametrize("size", [8, 100_000])
def test_state_that_nothing_else_holds_is_updated_in_place(size, jit, alone):
    state = types.SimpleNamespace(w=zyxc.asarray(np.zeros(size)), moments=[zyxc.asarray(np.ones(size))])

    @jit
    def step():
        state.w, state.moments = state.w + state.moments[0], [state.moments[0] * 2]

    def addresses():
        return [tensor.numpy().ctypes.data for tensor in (state.w, *state.moments)]

    step()
    gc.collect()
    before = addresses()
    for _ in range(3):
        step()
        assert addresses() == before
    assert state.w.tolist() == [15] * size


HOLDS = {
    "the Tensor": lambda weights: weights[0],
    "its list": lambda weights: weights,
    "its array": lambda weights: weights[0].numpy(),
    "a lazy result": lambda weights: weights[0] * 1,
    "a reshape": lambda weights: weights[0].reshape(2, -1),
}


@pytest.mark.parametrize("size", [8, 100_000])
@pytest.mark.parametrize("hold", HOLDS)
def test_a_tensor_that_can_still_be_seen_never_changes(hold, size, jit, alone):
    state = types.SimpleNamespace(weights=[zyxc.asarray(np.zeros(size))])

    @jit
    def step():
        state.weights = [state.weights[0] + 1]

    step(), step()
    gc.collect()
    held = HOLDS[hold](state.weights)
    step(), step()
    assert (np.asarray(held) == 2).all() and (state.weights[0].numpy() == 4).all()
