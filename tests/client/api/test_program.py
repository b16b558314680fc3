"""Programs: names, binding, the arrays that they take, and saving."""

import itertools
import math
from contextlib import contextmanager
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from compiling import document

import zyxc

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype(name) for name in (ml_dtypes.bfloat16, "float16", "float32", "float64")]
DTYPES = [*map(np.dtype, ["bool", *INTEGERS]), *FLOATS]
X, W, B, OTHER = np.random.default_rng(0).standard_normal((4, 5, 7), np.float32)


def compiled(graph, target="cpu"):
    return zyxc.compile(graph, target=target, numerics="strict", budget=0)


def layer(target="cpu"):
    """x * w**2 + b. Its author lists the inputs in another order than it uses them, and one more."""
    inputs = {"bias": B, "unused": X[0, :2], "x": X, "weight": W}
    nodes = [
        ("s", "multiply", ["weight", "weight"]),
        ("p", "multiply", ["x", "s"]),
        ("y", "add", ["p", "bias"]),
    ]
    return compiled(document(inputs, nodes, frozen=("weight", "bias")), target)


def copies(x, *outputs):
    return compiled(document({"x": x}, [(name, "asarray", ["x"]) for name in outputs], list(outputs)))


@cache
def identity(dtype, *shape):
    program = copies(np.empty(shape, dtype), "y")
    return lambda value: program({"x": value})["y"]


@contextmanager
def refused(kind, message):
    with pytest.raises(kind, match=message) as refusal:
        yield
    assert isinstance(refusal.value, zyxc.Error)


def assert_layer(outputs, w=W, b=B):
    assert list(outputs) == ["y"]
    np.testing.assert_array_equal(outputs["y"], X * (w * w) + b, strict=True)


def test_a_program_describes_itself_in_its_authors_terms():
    program = layer()
    assert [(x.name, x.shape, x.frozen) for x in program.inputs] == [
        ("bias", (5, 7), True),
        ("unused", (2,), False),
        ("x", (5, 7), False),
        ("weight", (5, 7), True),
    ]
    assert [(y.name, y.dtype, y.shape) for y in program.outputs] == [("y", np.float32, (5, 7))]
    assert program.report["numerics"] == "strict"
    assert "('x') -> ('y')" in repr(program.bind({"weight": W, "bias": B}))


def test_bind_takes_a_snapshot_and_ignores_extra_entries():
    w, b = W.copy(), B.copy()
    model = layer().bind({"weight": w, "bias": b, "optimizer.step": "anything"})
    w[:] = b[:] = 0
    assert_layer(model({"x": X}))


def test_binding_in_parts_and_again_leaves_earlier_programs_alone():
    program = layer()
    half = program.bind({"weight": W})
    whole = half.bind({"bias": B})
    assert_layer(whole.bind({"weight": OTHER})({"x": X}), w=OTHER)
    assert_layer(whole({"x": X}))
    assert_layer(half({"x": X, "bias": OTHER}), b=OTHER)
    with refused(ValueError, "inputs 'bias', 'weight' are missing"):
        program({"x": X})


def test_weights_given_in_a_call_hold_for_that_call_alone():
    model = layer().bind({"weight": W, "bias": B})
    assert_layer(model({"x": X, "weight": OTHER}), w=OTHER)
    assert_layer(model({"x": X}))


def test_mappings_of_any_kind_are_taken(tmp_path):
    np.savez(tmp_path / "all.npz", x=X, weight=W, bias=B, unused=[1, 2])
    with np.load(tmp_path / "all.npz") as arrays:
        assert_layer(layer()(arrays))


def test_only_frozen_inputs_can_be_bound():
    with refused(ValueError, "'x' is not frozen"):
        layer().bind({"x": X})


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({}, ValueError, r"input 'x' is missing: expected float32 of shape \(5, 7\)"),
        ({"x": X, "wieght": W}, ValueError, "no input 'wieght': did you mean 'weight'"),
        ({"x": X, 3: W}, ValueError, "no input 3: the inputs are 'bias', 'unused'"),
        ({"x": X.T}, ValueError, r"input 'x': expected shape \(5, 7\), not \(7, 5\)"),
        ({"x": X, "unused": X}, ValueError, "input 'unused': expected shape"),
        ({"x": [[1], [1, 2]]}, ValueError, "input 'x': it is not an array"),
        ({"x": None}, TypeError, "input 'x': .*NoneType"),
        ({"x": X / np.float64(3)}, TypeError, "input 'x': .*float32.*float64"),
        ({"x": X.astype(complex)}, TypeError, "input 'x': .*float32.*complex128"),
        ({"x": X.astype(str)}, TypeError, "input 'x': expected dtype float32"),
        ([X], TypeError, "mapping from names to arrays, not list"),
    ],
)
def test_a_mistake_in_a_call_is_named(inputs, error, message):
    with refused(error, message):
        layer().bind({"weight": W, "bias": B})(inputs)


LAYOUTS = {
    "transposed": lambda x: np.ascontiguousarray(x.T).T,
    "reversed": lambda x: x[::-1, ::-1],
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "big-endian and wider": lambda x: np.asfortranarray(x.astype(">f8")),
    "list": lambda x: x.tolist(),
    "buffer": memoryview,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_of_any_layout_acts_as_its_contiguous_copy(layout):
    given = {name: LAYOUTS[layout](array.copy()) for name, array in {"x": X, "weight": W, "bias": B}.items()}
    x, w, b = (np.array(value, np.float32) for value in given.values())
    model = layer().bind({"weight": given["weight"]})
    y = model({"x": given["x"], "bias": given["bias"]})["y"]
    np.testing.assert_array_equal(y, x * (w * w) + b, strict=True)
    np.testing.assert_array_equal(given["x"], x)


@pytest.mark.parametrize("value", [3, 3.0, np.int8(3), np.array(3.0)])
def test_scalars_go_in_and_come_out_as_arrays(value):
    y = identity("float32")(value)
    assert (type(y), y.shape, y.dtype, y) == (np.ndarray, (), np.float32, 3)


def test_python_floats_round_but_do_not_overflow_or_truncate():
    np.testing.assert_array_equal(identity("float32", 2)([0.1, math.inf]), np.float32([0.1, math.inf]))
    for dtype, value in ("float32", 1e300), ("int32", 0.5), ("uint8", -1), ("int64", 2**70):
        with refused(TypeError, "input 'x'"):
            identity(dtype)(value)


def test_a_dtype_is_converted_exactly_when_no_value_changes():
    edges = [2**bits + step for bits in (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64) for step in (-1, 0, 1)]
    values = [*edges, *(-edge for edge in edges), 0.5, 1e-40, 1e300, math.inf, math.nan]

    def exactly(value, dtype):
        """An array of `value`, or None if `dtype` does not hold it. Python compares numbers exactly."""
        try:
            with np.errstate(all="ignore"):
                array = np.array([float(value) if dtype in FLOATS else value], dtype)
        except (OverflowError, ValueError):
            return None
        return array if array.item() == value or (math.isnan(value) and dtype in FLOATS) else None

    for source, target, value in itertools.product(DTYPES, DTYPES, values):
        if (given := exactly(value, source)) is None:
            continue
        if (expected := exactly(value, target)) is None:
            with refused(TypeError, f"{target}.*{source}"):
                identity(target, 1)(given)
        else:
            converted = identity(target, 1)(given)
            assert converted.dtype == target
            assert converted.item() == expected.item() or (math.isnan(converted.item()) and math.isnan(value))


def test_outputs_come_in_order_and_own_their_memory():
    outputs = copies(X, "z", "a")({"x": X})
    assert list(outputs) == ["z", "a"]
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations([X, *outputs.values()], 2))


def test_a_failed_check_names_the_node_even_after_saving(tmp_path):
    inputs = {"table": X[:3], "x": np.zeros(1, np.int64)}
    compiled(document(inputs, [("rows", "take", ["table", "x"], {"axis": 0})])).save(tmp_path / "p.zyxc")
    with refused(IndexError, r"^node 'rows' \(take\): index 3 is out of range"):
        zyxc.load(tmp_path / "p.zyxc")({"table": X[:3], "x": [3]})


def test_weights_are_saved_only_when_asked(tmp_path):
    model = layer().bind({"weight": W, "bias": B})
    model.save(tmp_path / "bare.zyxc")
    model.save(str(tmp_path / "full.zyxc"), weights=True)
    bare, full = zyxc.load(tmp_path / "bare.zyxc"), zyxc.load(str(tmp_path / "full.zyxc"))
    assert (bare.inputs, bare.outputs, bare.report) == (model.inputs, model.outputs, model.report)
    with refused(ValueError, "missing"):
        bare({"x": X})
    assert_layer(full({"x": X}))
    assert_layer(full.bind({"bias": OTHER})({"x": X}), b=OTHER)


def test_a_plan_without_names_gets_numbered_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))
    cached = tmp_path / "plans" / f"{copies(X, 'y').report['plan']}.zyxc"
    np.testing.assert_array_equal(zyxc.load(cached)({"input0": X})["output0"], X)


def test_a_plan_for_another_device_is_refused_only_when_used(tmp_path):
    layer(target="cuda:sm_90").save(tmp_path / "p.zyxc")
    program = zyxc.load(tmp_path / "p.zyxc")
    assert len(program.inputs) == 4
    for use in program, program.bind:
        with pytest.raises(zyxc.Error, match="CUDA"):
            use({"weight": W})


def test_a_file_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "graph.json").write_text("{}")
    with refused(ValueError, r"graph\.json: this is not a zyxc plan file"):
        zyxc.load(tmp_path / "graph.json")
    for use in zyxc.load, layer().save:
        with refused(ValueError, r"p\.zyxc: No such file"):
            use(tmp_path / "absent" / "p.zyxc")
        with refused(ValueError, "directory"):
            use(tmp_path)
        with refused(TypeError, "expected a path"):
            use(None)


def test_binding_again_under_a_misspelt_name_is_an_error_and_spare_entries_are_not():
    ones = np.ones(2, np.float32)
    weights = {"layer.0.weight": ones, "layer.0.bias": ones}
    bound = zyxc.compile(document(weights, [("y", "add", list(weights))], frozen=weights), budget=0).bind(
        weights
    )
    for name in ("layer.0.wieght", "Layer.0.Weight", "model.layer.0.weight"):
        with refused(ValueError, r"did you mean 'layer\.0\.weight'"):
            bound.bind({name: 2 * ones, "layer.0.bias": ones})
    with refused(ValueError, "no input 'w'"):
        bound.bind({"w": ones})
    spare = {"layer.1.weight": ones, "step": 7}
    assert bound.bind({"layer.0.bias": 2 * ones, **spare})()["y"].tolist() == [3, 3]
