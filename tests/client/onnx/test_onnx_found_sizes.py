"""A size that depends on data is found by each call, and costs no compile."""

import pickle

import numpy as np
import onnxruntime
import pytest

import zyxc
from tests.client.onnx.nodes import Given, Nodes

RANDOM = np.random.default_rng(0)
STRETCH = """g (float[length] x) => (float[1, 1, ?] y) {
    total = ReduceSum <keepdims = 0> (x)
    frames = Cast <to = 7> (total)
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    steps = Range (zero, frames, one)
    times = Cast <to = 1> (steps)
    axes = Constant <value_ints = [0, 1]> ()
    %s
}"""
RAMP = STRETCH % "y = Unsqueeze (times, axes)"
SMOOTHED = STRETCH % "row = Unsqueeze (times, axes) y = Conv <pads = [1, 1]> (row, w)"


def assert_agrees(program, path, calls):
    session = onnxruntime.InferenceSession(path)
    for inputs in calls:
        for ours, theirs in zip(program(inputs).values(), session.run(None, inputs), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)


def totals(*numbers):
    return [{"x": np.array([n] + [0] * extra, np.float32)} for extra, n in enumerate(numbers)]


def test_selections_have_one_plan_that_can_be_saved(parse, save, tmp_path):
    text = """g (float[rows, 3] x, bool[rows] keep) => (int64[2, ?] places, float[?, 3] kept, float[?] values,
                                                        int64[?] firsts, int64[?] groups, int64[?] counts) {
        places = NonZero (x)
        kept = Compress <axis = 0> (x, keep)
        values, firsts, groups, counts = Unique <sorted = 0> (x) }"""
    zyxc.compile(path := save(parse(text)), budget=0).save(tmp_path / "plan.zyxc", weights=True)
    program = zyxc.load(tmp_path / "plan.zyxc")
    assert [(y.name, y.shape) for y in program.outputs][:2] == [
        ("places", (2, "places_1")),
        ("kept", ("kept_0", 3)),
    ]
    calls = [
        {"x": RANDOM.integers(0, high, (rows, 3)).astype(np.float32), "keep": RANDOM.random(rows) < high / 9}
        for rows, high in [(1, 1), (5, 4), (40, 9)]
    ]
    assert_agrees(program, path, calls)


def test_a_range_that_depends_on_data_has_one_plan_until_it_needs_more_room(parse, save, tmp_path):
    program = zyxc.compile(path := save(parse(RAMP)), budget=0)
    program.save(tmp_path / "plan.zyxc", weights=True)
    saved = zyxc.load(tmp_path / "plan.zyxc")
    assert_agrees(saved, path, totals(3, 0, 200, 17))
    with pytest.raises(ValueError, match="a size is 5000"):
        saved(totals(5000)[0])
    for each in (program, pickle.loads(pickle.dumps(program))):
        assert_agrees(each, path, totals(5000, 3, -2))


def test_an_empty_selection_has_a_softmax_and_a_maximum(parse, save):
    text = """g (float[n] x, bool[n] keep) => (float[?] y, float[1] top) {
        kept = Compress (x, keep)
        y = Softmax (kept)
        top = ReduceMax (kept) }"""
    program, x = zyxc.compile(path := save(parse(text)), budget=0), np.arange(3, dtype=np.float32)
    assert_agrees(program, path, [{"x": x, "keep": x > least} for least in (0, 2)])


def test_a_slice_ends_where_the_data_says_in_one_plan(parse, save, tmp_path):
    text = (
        "g (float[n] x, int64[n] ends) => (float[?] y) { end = ReduceMax (ends) y = Slice (x, start, end) }"
    )
    zyxc.compile(path := save(parse(text, start=np.array([0]))), budget=0).save(tmp_path / "plan.zyxc")
    calls = [{"x": RANDOM.random(5, np.float32), "ends": np.full(5, end)} for end in (2, 0, 5, 9)]
    assert_agrees(zyxc.load(tmp_path / "plan.zyxc"), path, calls)


def test_a_convolution_takes_a_found_size_and_refuses_an_empty_one(parse, save):
    path = save(parse(SMOOTHED, w=np.array([[[1, 2, 4]]], np.float32)))
    program = zyxc.compile(path, budget=0)
    assert "length" in program.sizes
    assert_agrees(program, path, totals(1, 9, 100))
    with pytest.raises(ValueError, match="does not fit"):
        program(totals(0)[0])


@pytest.mark.parametrize("total", ["ReduceMax <keepdims = 0> (ends)", "Gather (ends, last)"])
def test_a_size_from_a_few_durations_is_found_after_their_sum(parse, save, total):
    text = f"""g (float[1, 70] x) => (int64[?] y) {{
        durations = MatMul (x, w)
        whole = Cast <to = 7> (durations)
        flat = Squeeze (whole)
        ends = CumSum (flat, zero)
        frames = {total}
        y = Range (zero, frames, one) }}"""
    numbers = {"zero": np.array(0), "one": np.array(1), "last": np.array(-1)}
    program = zyxc.compile(save(parse(text, w=np.ones((70, 3), np.float32), **numbers)), budget=0)
    assert program.outputs[0].shape == ("y_0",)
    assert program({"x": np.eye(1, 70, dtype=np.float32) * 2})["y"].tolist() == [*range(6)]


def test_a_size_that_an_op_needs_as_a_number_gets_a_plan_for_each_value(parse, save):
    text = "g (float[n] x) => (int64[?] y) { places = NonZero (x) y = Squeeze (places) }"
    program = zyxc.compile(save(parse(text)), budget=0)
    assert program({"x": np.array([0, 1, 1], np.float32)})["y"].tolist() == [1, 2]
    assert program({"x": np.array([0, 0, 1], np.float32)})["y"].tolist() == 2


def test_linear_resizing_and_spectra_take_named_lengths(parse, save):
    text = """g (float[1, 1, length] x) => (float[1, 1, ?] long, float[1, 1, ?] short, float[1, ?, 3, 2] y) {
        long = Resize <mode = "linear"> (x, , up)
        short = Resize <mode = "linear"> (long, , down)
        signal = Transpose <perm = [0, 2, 1]> (long)
        y = STFT (signal, step, window) }"""
    up, down, window = (np.array(x, np.float32) for x in ([1, 1, 6], [1, 1, 1 / 3], [1, 2, 3, 1]))
    path = save(parse(text, up=up, down=down, step=np.array(2), window=window))
    program = zyxc.compile(path, budget=0)
    assert "length" in program.sizes
    assert_agrees(program, path, [{"x": RANDOM.random((1, 1, n), np.float32)} for n in (1, 7)])


@pytest.mark.parametrize(("size", "onesided"), [(20, 1), (6, 0)])
def test_the_real_bins_of_short_frames_fall_on_onnx_runtime_s_side_of_the_branch_cut(parse, size, onesided):
    text = f"g (float[2, n, 1] x) => (float[2, ?, ?, 2] y) {{ y = STFT <onesided = {onesided}> (x, step, window) }}"
    window = np.hanning(size + 1)[:size].astype(np.float32)
    model = parse(text, step=np.array(5), window=window).SerializeToString()
    x = {"x": RANDOM.normal(-0.03, 0.01, (2, 2000, 1)).astype(np.float32)}
    ours, [theirs] = zyxc.compile(model, budget=0)(x)["y"], onnxruntime.InferenceSession(model).run(None, x)
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert np.mean((ours > 0) == (theirs > 0), axis=(0, 1)).min() > 0.9


def test_cubic_sampling_pads_each_neighbour_as_pytorch_does(tmp_path):
    import torch

    nodes, x = Nodes(), RANDOM.random((1, 2, 3, 4), np.float32)
    grid, expected = RANDOM.uniform(-3, 3, (1, 5, 6, 2)).astype(np.float32), []
    for padding, corners in [("border", 0), ("reflection", 0), ("reflection", 1)]:
        nodes.add(
            "GridSample", Given(x), Given(grid), mode="cubic", padding_mode=padding, align_corners=corners
        )
        args = torch.tensor(x), torch.tensor(grid), "bicubic", padding, bool(corners)
        expected.append(torch.nn.functional.grid_sample(*args).numpy())
    np.testing.assert_allclose(list(nodes.run(tmp_path).values()), expected, atol=1e-5)


def test_random_ops_follow_their_distributions_and_only_a_seed_repeats_their_sequence(tmp_path):
    nodes, shape = Nodes(), [20_000]
    nodes.add("RandomNormal", shape=shape, mean=3.0, scale=2.0)
    nodes.add("RandomNormalLike", Given(np.zeros(shape, np.float32)))
    nodes.add("RandomUniform", shape=shape, low=1.0, high=4.0, seed=5.0)
    nodes.add("Bernoulli", Given(np.full(shape, 0.25, np.float32)))
    nodes.add("Multinomial", Given(np.array([[0, -np.inf, np.log(3)]], np.float32)), sample_size=shape[0])
    program = zyxc.compile(nodes.save(tmp_path), budget=0)
    assert {x.name for x in program.inputs} == nodes.inputs.keys()
    first, second = (np.array([y.ravel() for y in program(nodes.inputs).values()]) for _ in range(2))
    np.testing.assert_allclose(first.mean(axis=1), [3, 0, 2.5, 0.25, 1.5], atol=0.1)
    np.testing.assert_allclose(first.std(axis=1), [2, 1, 0.866, 0.433, 0.866], rtol=0.05)
    np.testing.assert_allclose(np.corrcoef(first), np.eye(5), atol=0.05)
    assert not (first == second).all(axis=1).any()
    again = zyxc.compile(nodes.save(tmp_path), budget=0)
    for earlier in (first, second):
        later = np.array([y.ravel() for y in again(nodes.inputs).values()])
        assert (earlier == later).all(axis=1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("settings", ["dtype = 11", "dtype = 11, seed = 1.0"])
def test_each_step_of_a_loop_draws_other_numbers(parse, save, settings):
    text = """g (float[1] x) => (double[8, 1] y) {
        trips = Constant <value_int = 8> ()
        y = Loop (trips, "") <body = b (int64 i, bool on) => (bool still, double[1] drawn) {
            still = Identity (on)
            drawn = RandomUniformLike <%s> (x) }> }"""
    y = zyxc.compile(save(parse(text % settings)), budget=0)({"x": np.zeros(1, np.float32)})["y"]
    assert len(np.unique(y)) == 8
