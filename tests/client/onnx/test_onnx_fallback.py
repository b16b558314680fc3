"""Nodes that zyxc lacks run in ONNX Runtime, between parts that are compiled."""

import pickle
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skl2onnx import to_onnx
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import zyxc
from zyxc._api.compiler import Compiler
from zyxc.onnx import InferenceSession

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.standard_normal((1025, 5), np.float32)
CLASSES = (ROWS[:, 0] > 0) + (ROWS[:, 1] > 0) * 1
WORDS = np.array(["red", "green", "blue"], object)[CLASSES]
DETECT = """g (float[1, n, 4] boxes, float[1, 1, n] logits) => (float[?, 4] kept, float[n, 4] all)
    <int64[1] most = {100}, float[1] overlap = {0.3}, float[1] least = {0.5}, int64 two = {2}, int64[1] first = {0}> {
    scores = Sigmoid (logits)
    chosen = NonMaxSuppression (boxes, scores, most, overlap, least)
    rows = Gather <axis = 1> (chosen, two)
    all = Squeeze (boxes, first)
    picked = Gather (all, rows)
    kept = Mul (picked, overlap)
}"""


@pytest.fixture
def plans(monkeypatch):
    graphs, compile = [], Compiler.__call__
    monkeypatch.setattr(
        Compiler, "__call__", lambda *args, **kwargs: graphs.append(args[1]) or compile(*args, **kwargs)
    )
    return graphs


def open_both(model, ops):
    data = model.SerializeToString()
    with pytest.warns(UserWarning, match=f"they run in ONNX Runtime: {ops}$") as caught:
        session = InferenceSession(data, budget=0)
    assert len(caught) == 1
    return session, onnxruntime.InferenceSession(data)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, dict):
        assert actual == pytest.approx(expected, abs=1e-5)
    elif expected.dtype.kind == "f":
        assert_allclose(actual, expected, atol=1e-5, strict=True)
    else:
        assert_array_equal(actual, expected, strict=True)


def assert_agree(sessions, feed):
    assert_same(*(session.run(None, feed) for session in sessions))


def candidates(count):
    return {
        "boxes": RANDOM.random((1, count, 4), np.float32),
        "logits": RANDOM.standard_normal((1, 1, count), np.float32),
    }


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("steps", "rows", "labels", "ops"),
    [
        (
            [StandardScaler(), PCA(3), RandomForestClassifier(5, random_state=0)],
            ROWS,
            WORDS,
            ".*TreeEnsemble.*ZipMap",
        ),
        ([StandardScaler(), MLPClassifier(8, max_iter=5, random_state=0)], ROWS, CLASSES, ".*Scaler.*ZipMap"),
        ([GradientBoostingRegressor(n_estimators=5)], ROWS, ROWS[:, 0], "ai.onnx.ml.TreeEnsemble\\w*"),
        ([OneHotEncoder(), LogisticRegression()], WORDS[:, None], CLASSES, ".*LinearClassifier.*"),
    ],
    ids=["forest", "network", "boosting", "strings"],
)
def test_a_scikit_learn_pipeline_agrees(steps, rows, labels, ops):
    model = to_onnx(make_pipeline(*steps).fit(rows, labels), rows[:1], target_opset=18)
    sessions = open_both(model, ops)
    for count in (1, 7, 1025):
        assert_agree(sessions, {"X": rows[:count]})
    if isinstance(steps[-1], MLPClassifier):
        for session in sessions:
            with pytest.raises(Exception, match=r"ArrayFeatureExtractor.*num_indices = 0"):
                session.run(None, {"X": rows[:0]})
    else:
        assert_agree(sessions, {"X": rows[:0]})
    ours, theirs = (
        [(x.name, x.type, x.shape) for x in (*s.get_inputs(), *s.get_outputs())] for s in sessions
    )
    assert ours == theirs


def test_what_follows_a_result_of_unknown_size_is_compiled_once(parse, plans):
    sessions = open_both(parse(DETECT), "NonMaxSuppression")
    for count in range(10, 30):
        assert_agree(sessions, candidates(count))
    assert len(plans) == 2
    assert_agree(sessions, candidates(5) | {"logits": np.full((1, 1, 5), -1, np.float32)})


def test_a_shape_from_before_a_cut_stays_a_named_size(parse, plans):
    text = """g (float[n, 3] x) => (float[n, 3] y) <int64 front = {0}> {
        shape = Shape (x)
        row = Neg (x)
        list = SequenceConstruct (row, row)
        first = SequenceAt (list, front)
        ones = ConstantOfShape <value = float[1] {1}> (shape)
        y = Add (first, ones)
    }"""
    sessions = open_both(parse(text), "SequenceAt, SequenceConstruct")
    for count in range(1, 9):
        assert_agree(sessions, {"x": ROWS[:count, :3]})
    assert len(plans) == 2


def test_sequences_and_strings_enter_and_leave(parse):
    text = """g (seq(float[?]) list, string[n] words) => (seq(float[?]) longer, string[n] twice, string[n] words) {
        joined = ConcatFromSequence <axis = 0> (list)
        negated = Neg (joined)
        longer = SequenceInsert (list, negated)
        twice = StringConcat (words, words)
    }"""
    sessions = open_both(parse(text, opset=20), "ConcatFromSequence, SequenceInsert, StringConcat")
    assert_agree(sessions, {"list": [ROWS[0], ROWS[1, :2]], "words": WORDS[:4]})


def test_a_branch_with_such_an_op_runs_there_whole_with_what_it_reads(parse, save):
    text = """g (float[200] x, bool c) => (float[?] y) {
        product = Mul (x, w)
        y = If (c) <
            then_branch = t () => (float[?] a) {
                s = SequenceConstruct (product, w)
                a = ConcatFromSequence <axis = 0> (s)
            },
            else_branch = e () => (float[?] b) { b = Neg (product) }>
    }"""
    x = ROWS[:200, 0]
    path = save(parse(text, w=ROWS[:200, 1].copy()), save_as_external_data=True, size_threshold=0)
    with pytest.warns(UserWarning, match="ConcatFromSequence, SequenceConstruct$"):
        sessions = InferenceSession(path, budget=0), onnxruntime.InferenceSession(path)
    for condition in (True, False):
        assert_agree(sessions, {"x": x, "c": np.array(condition)})


def test_forms_of_ops_that_zyxc_lacks_are_in_the_one_warning(parse):
    text = """g (float[n, 1, 2] x) => (float[1, 1, 2] y) {
        "", last = GRU <hidden_size = 2, clip = 0.5> (x, gates, gates)
        negated = Neg (last)
        "", y = RNN <hidden_size = 2, clip = 0.5> (negated, w, w)
    }"""
    sessions = open_both(parse(text, gates=ROWS[None, :6, :2], w=ROWS[None, :2, :2]), "GRU, RNN")
    assert_agree(sessions, {"x": ROWS[:4, None, :2]})


def test_a_form_that_shows_only_in_a_call_moves_then(parse):
    text = """g (float[] x) => (float[] y) {
        negated = Neg (x)
        y = RNN <hidden_size = 2, clip = 0.5> (negated, w, w)
    }"""
    data, feed = parse(text, w=ROWS[None, :2, :2]).SerializeToString(), {"x": ROWS[:4, None, :2]}
    sessions = InferenceSession(data, budget=0), onnxruntime.InferenceSession(data)
    with pytest.warns(UserWarning, match="RNN$"):
        assert_agree(sessions, feed)
    with pytest.raises(ValueError, match=r"RNN.*not supported"):
        InferenceSession(data, budget=0, fallback=False).run(None, feed)


def test_compile_gives_a_program_that_can_be_pickled_but_not_saved(parse, save, tmp_path):
    path, feed = save(parse(DETECT)), candidates(9)
    with pytest.warns(UserWarning, match="NonMaxSuppression"):
        program = pickle.loads(pickle.dumps(zyxc.compile(path, budget=0)))
    assert_same(list(program(feed).values()), onnxruntime.InferenceSession(path).run(None, feed))
    assert [(x.name, x.shape) for x in program.inputs] == [("boxes", (1, "n", 4)), ("logits", (1, 1, "n"))]
    with pytest.raises(ValueError, match="'logits' is missing"):
        program({"boxes": feed["boxes"]})
    with pytest.raises(ValueError, match=r"no one plan to save.*ONNX Runtime"):
        program.save(tmp_path / "plan.zyxc")


@pytest.mark.parametrize("load", [zyxc.compile, InferenceSession])
def test_without_fallback_or_without_onnx_runtime_it_is_an_error(parse, load, monkeypatch):
    data = parse(DETECT).SerializeToString()
    with pytest.raises(ValueError, match=r"not supported: NonMaxSuppression \(1 node\)$"):
        load(data, fallback=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ValueError, match=r"NonMaxSuppression.*the package onnxruntime"):
        load(data)


def test_onnx_runtime_reads_no_file_that_zyxc_would_not(parse, save, monkeypatch):
    model = parse("""g (float[1] x) => (seq(float[1]) y) {
        c = Constant <value = float[1] {0}> ()
        y = SequenceConstruct (x, c)
    }""")
    tensor = model.graph.node[0].attribute[0].t
    tensor.ClearField("float_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="other.bin")
    path = save(model)
    (path.parent.parent / "other.bin").write_bytes(bytes(4))
    monkeypatch.chdir(path.parent.parent)
    with pytest.raises(ValueError, match=r"'other\.bin' is missing"):
        InferenceSession(path)


def test_it_works_once_onnx_runtimes_class_is_swapped(parse, monkeypatch):
    theirs = onnxruntime.InferenceSession(data := parse(DETECT).SerializeToString())
    monkeypatch.setattr(onnxruntime, "InferenceSession", InferenceSession)
    monkeypatch.setattr(onnxruntime, "SessionOptions", zyxc.onnx.SessionOptions)
    with pytest.warns(UserWarning, match="NonMaxSuppression"):
        assert_agree((onnxruntime.InferenceSession(data, budget=0), theirs), candidates(9))


def test_types_that_inference_cannot_tell_follow_from_the_call(parse):
    model = parse("""g (float[n, 5] x) => (float[n, 5] y) {
        a = com.microsoft.Gelu (x)
        b = ai.onnx.ml.Normalizer <norm = "L1"> (a)
        y = Neg (b)
    }""")
    model.opset_import.extend(onnx.helper.make_opsetid(name, 1) for name in ("com.microsoft", "ai.onnx.ml"))
    assert_agree(open_both(model, "ai.onnx.ml.Normalizer"), {"x": ROWS[:4]})


def test_a_program_gives_narrow_floats_in_their_own_dtype(parse):
    model = parse("g (float[2] x) => (float8e4m3fn[2] y) { y = Cast <to = 17> (x) }", opset=19)
    with pytest.warns(UserWarning, match="Cast$"):
        program = zyxc.compile(model.SerializeToString())
    assert program({"x": [1.5, -2]})["y"].astype(np.float32).tolist() == [1.5, -2]
