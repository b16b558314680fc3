"""`InferenceSession` against ONNX Runtime's: its results, its descriptions and its errors."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import zyxc
from zyxc._api.compiler import Compiler
from zyxc.onnx import InferenceSession, SessionOptions
from zyxc.runtime.native import steps

TABLE = np.arange(600, dtype=np.float32).reshape(100, 6) / 600
EMBED = """g (int64[batch, length] ids, float[6] gain) => (float[batch, length, 6] y, float[?, ?] total) {
    rows = Gather (table, ids)
    y = Mul (rows, gain)
    axes = Constant <value = int64[1] {1}> ()
    total = ReduceSum <keepdims = 0> (y, axes)
}"""


@pytest.fixture(scope="module")
def data(parse):
    model = parse(EMBED, table=TABLE, gain=np.full(6, 2, np.float32))
    model.producer_name, model.doc_string = "a test", "It embeds."
    onnx.helper.set_model_props(model, {"rate": "22050"})
    return model.SerializeToString()


@pytest.fixture(scope="module")
def sessions(data):
    return InferenceSession(data, budget=0), onnxruntime.InferenceSession(data)


@pytest.fixture
def plans(monkeypatch):
    """Grows by one for each graph that is compiled, or found in the cache."""
    graphs, compile = [], Compiler.__call__
    monkeypatch.setattr(
        Compiler, "__call__", lambda *args, **kwargs: graphs.append(args[1]) or compile(*args, **kwargs)
    )
    return graphs


def ids(*shape):
    return {"ids": np.random.default_rng(0).integers(0, 100, shape)}


def assert_agree(sessions, feed, names=None):
    ours, theirs = (session.run(names, feed) for session in sessions)
    assert type(ours) is list
    for actual, expected in zip(ours, theirs, strict=True):
        assert_allclose(actual, expected, rtol=1e-4, strict=True)


@pytest.mark.parametrize("names", [None, [], ["total"], ["total", "y"]])
def test_the_named_outputs_come_in_order(sessions, names):
    assert_agree(sessions, ids(2, 3), names)


def test_a_list_and_an_ort_value_are_inputs_too(sessions):
    assert_agree(sessions, {"ids": [[1, 2]]})
    assert_agree(sessions, {"ids": onnxruntime.OrtValue.ortvalue_from_numpy(ids(1, 2)["ids"])})


def test_an_initialiser_is_overridden_for_one_call(sessions):
    assert_agree(sessions, ids(2, 3) | {"gain": np.arange(6, dtype=np.float32)})
    assert_agree(sessions, ids(2, 3))


@pytest.mark.parametrize("kind", [SessionOptions, onnxruntime.SessionOptions])
def test_an_initialiser_in_the_options_replaces_the_models_own(data, kind, tmp_path):
    options, table = kind(), onnxruntime.OrtValue.ortvalue_from_numpy(-TABLE)
    options.optimized_model_filepath = path = str(tmp_path / "optimized.onnx")
    for name in ("table", "of another model"):
        options.add_initializer(name, table)
    session = InferenceSession(data, options, budget=0)
    for feed in (ids(2, 3), ids(1025, 1)):
        assert_array_equal(session.run(["y"], feed)[0], -2 * TABLE[feed["ids"]])
    assert (options.optimized_model_filepath, list(tmp_path.iterdir())) == (path, [])


def test_external_initialisers_are_honoured_or_refused(data, save):
    path = save(onnx.load_from_string(data), save_as_external_data=True, location="weights.bin")
    ours, theirs, table = SessionOptions(), onnxruntime.SessionOptions(), -TABLE
    for options in (ours, theirs):
        options.add_external_initializers(["table"], [onnxruntime.OrtValue.ortvalue_from_numpy(table)])
    session = InferenceSession(path.read_bytes(), ours, budget=0)
    assert_array_equal(session.run(["y"], {"ids": [[3]]})[0], -2 * TABLE[None, 3:4])
    with pytest.raises(ValueError, match=r"give them to a zyxc\.onnx\.SessionOptions"):
        InferenceSession(path, theirs)


def test_run_options_that_would_change_the_result_are_not_passed_over(sessions, tmp_path):
    options, file, adapter = onnxruntime.RunOptions(), onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    assert_array_equal(sessions[0].run(["y"], {"ids": [[3]]}, options)[0], 2 * TABLE[None, 3:4])
    file.set_parameters({"gain": onnxruntime.OrtValue.ortvalue_from_numpy(TABLE[0])})
    file.export_adapter(path := str(tmp_path / "gain.onnx_adapter"))
    adapter.Load(path)
    options.add_active_adapter(adapter)
    with pytest.raises(ValueError, match="adapters"):
        sessions[0].run(None, ids(1, 1), options)
    options = onnxruntime.RunOptions()
    options.terminate = True
    assert_fails_alike(
        *(lambda session=session: session.run(None, ids(1, 1), options) for session in sessions)
    )


def test_a_seed_advances_from_call_to_call_whichever_plan_runs(parse):
    data = parse(
        "g (float[n] x) => (float[n] y) { y = RandomUniformLike <seed = 1.0> (x) }"
    ).SerializeToString()
    first, second = (
        [session.run(None, {"x": np.zeros(n, np.float32)})[0][0] for n in (1, 1025, 1, 1025)]
        for session in (InferenceSession(data, budget=0), InferenceSession(data, budget=0))
    )
    assert first == second
    assert len(set(first)) == 4


def test_a_session_describes_itself_alike(sessions):
    def description(session):
        groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        meta = session.get_modelmeta()
        return (
            [[(x.name, x.type, x.shape) for x in group] for group in groups],
            {name: getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"},
            session.get_providers(),
            session.get_provider_options(),
            session._model_path,
        )

    assert description(sessions[0]) == description(sessions[1])


def test_optimum_can_make_its_binding_but_bind_nothing(sessions):
    binding = onnxruntime.IOBinding(sessions[0])
    with pytest.raises(Exception, match="ids"):
        binding.bind_cpu_input("ids", ids(1, 2)["ids"])


def test_no_size_is_out_of_range_and_few_plans_serve_them_all(data, sessions, plans):
    session = InferenceSession(data, budget=0)
    plans.clear()
    for batch in (1, 1024, 1025, 0, 3000, 70_000):
        for length in (1, 2, 7, 20):
            assert_agree((session, sessions[1]), ids(batch, length))
    assert len(plans) == 2


@pytest.mark.parametrize("size", [(8, 10, 12), 10])
def test_a_call_beyond_the_sizes_that_were_given_gets_a_wider_plan(data, sessions, plans, size):
    session = InferenceSession(data, budget=0, sizes={"length": size})
    plans.clear()
    for length in (*range(10, 0, -1), *range(11, 21)):
        assert_agree((session, sessions[1]), ids(2, length))
    assert len(plans) == 2


def test_each_side_of_a_branch_on_a_size_has_one_plan(parse, plans):
    data = parse("""g (float[length] x) => (float[?] y) <int64[1] start = {0}, int64[1] end = {10}> {
        head = Slice (x, start, end)
        y = Neg (head)
    }""").SerializeToString()
    sessions = InferenceSession(data, budget=0), onnxruntime.InferenceSession(data)
    for length in range(1, 21):
        assert_agree(sessions, {"x": np.arange(length, dtype=np.float32)})
    assert len(plans) <= 2


@pytest.mark.parametrize(
    ("node", "shapes"),
    [
        ("MatMul", lambda n: [(2, n), (n, 3)]),
        ("Gemm", lambda n: [(2, n), (n, 3)]),
        ("Concat <axis = 1>", lambda n: [(n, 2), (n, 3)]),
        ("Add", lambda n: [(n, 3), (1, 3)]),
    ],
)
def test_unnamed_axes_that_are_equal_or_broadcast_need_no_plan_for_each_size(parse, plans, node, shapes):
    data = parse(
        f"g (float[?, ?] a, float[?, ?] b) => (float[?, ?] y) {{ y = {node} (a, b) }}"
    ).SerializeToString()
    sessions = InferenceSession(data, budget=0), onnxruntime.InferenceSession(data)
    for n in range(4, 24):
        assert_agree(
            sessions,
            {
                name: TABLE.ravel()[: r * c].reshape(r, c)
                for name, (r, c) in zip("ab", shapes(n), strict=True)
            },
        )
    assert len(plans) <= 2


def test_a_scalar_may_be_given_with_an_axis(parse):
    data = parse("g (float x) => (float y) { y = Neg (x) }").SerializeToString()
    assert_agree((InferenceSession(data, budget=0), onnxruntime.InferenceSession(data)), {"x": TABLE[1, :1]})


def test_a_wider_plan_needs_the_files_no_more(data, sessions, save):
    path = save(onnx.load_from_string(data), save_as_external_data=True, location="weights.bin")
    session = InferenceSession(path, budget=0)
    assert session._model_path == str(path)
    for file in path.parent.iterdir():
        file.unlink()
    assert_agree((session, sessions[1]), ids(1025, 2))


def test_threads_share_a_session(sessions):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda batch: assert_agree(sessions, ids(batch, 3)), [1, 1025, 2, 2000] * 3))


def test_a_call_that_has_a_plan_does_not_wait_for_another_calls_compile(data, sessions, monkeypatch):
    pair, compile = (InferenceSession(data, budget=0), sessions[1]), Compiler.__call__
    assert_agree(pair, ids(1025, 3))

    def compile_after_a_call(*args, **kwargs):
        pool.submit(assert_agree, pair, ids(1026, 3)).result(timeout=20)
        return compile(*args, **kwargs)

    monkeypatch.setattr(Compiler, "__call__", compile_after_a_call)
    with ThreadPoolExecutor(1) as pool:
        assert_agree(pair, ids(0, 3))


def test_an_input_that_is_an_output_is_kept(parse):
    data = parse("g (float[n] x) => (float[n] x, float[n] y) { y = Neg (x) }").SerializeToString()
    session, x = InferenceSession(data, budget=0), np.ones(3, np.float32)
    [kept] = session.run(["x"], {"x": x})
    x += 1
    session.run(None, {"x": x})
    assert kept.tolist() == [1, 1, 1]


@pytest.mark.parametrize(("kind", "threads"), [(SessionOptions, 3), (onnxruntime.SessionOptions, 1)])
def test_the_thread_count_is_honoured(data, monkeypatch, kind, threads):
    pools, find_pool = set(), steps.thread_pool
    monkeypatch.setattr(steps, "thread_pool", lambda count: pools.add(count) or find_pool(count))
    monkeypatch.setenv("ZYXC_THREADS", "2")
    options = kind()
    options.intra_op_num_threads = options.inter_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = InferenceSession(data, options, budget=0, sizes={"batch": (1, 512, 1024)})
    for batch in (512, 1025):
        session.run(None, ids(batch, 128))
    assert pools == {threads} - {1}


def test_a_provider_that_is_not_available_is_passed_over(data):
    with pytest.warns(UserWarning, match="cannot use CoreMLExecutionProvider"):
        session = InferenceSession(
            data, None, [("CoreMLExecutionProvider", {}), "CPUExecutionProvider"], budget=0
        )
    assert session.get_providers() == ["CPUExecutionProvider"]


def assert_fails_alike(ours, theirs):
    with pytest.raises(Exception) as expected:
        theirs()
    with pytest.raises(expected.type) as caught:
        ours()
    assert isinstance(caught.value, zyxc.Error)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), expected.type)


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, {}),
        (None, ids(2)),
        (None, ids(2, 3) | {"other": TABLE}),
        (None, ids(2, 3) | {"table": TABLE}),
        (None, ids(2, 3) | {"gain": np.ones(5, np.float32)}),
        (None, {"ids": np.ones((2, 3), np.int32)}),
        (None, {"ids": np.full((2, 3), 100)}),
        (["other"], ids(2, 3)),
    ],
)
def test_a_bad_call_raises_the_same_kind_of_error(sessions, names, feed):
    assert_fails_alike(*(lambda session=session: session.run(names, feed) for session in sessions))


@pytest.mark.parametrize("fault", ["absent", "damaged", "unknown op", "type"])
def test_a_bad_model_raises_the_same_kind_of_error(parse, tmp_path, fault):
    source = {
        "absent": tmp_path / "absent.onnx",
        "damaged": b"\xff" * 50,
        "unknown op": parse("g (float[3] x) => (float[3] y) { y = own.Thing (x) }").SerializeToString(),
        "type": 5,
    }[fault]
    assert_fails_alike(lambda: InferenceSession(source), lambda: onnxruntime.InferenceSession(source))


def test_compile_takes_bytes_and_finds_their_translation_again(data, plans):
    for _ in range(2):
        plans.clear()
        program = zyxc.compile(data, budget=0)
        assert_array_equal(program({"ids": [[3]]})["y"], 2 * TABLE[None, 3:4])
    assert plans == []
    assert program(ids(0, 2))["y"].shape == (0, 2, 6)


def test_bytes_read_no_files(data, save, monkeypatch):
    path = save(onnx.load_from_string(data), save_as_external_data=True, location="weights.bin")
    zyxc.compile(path, budget=0)
    monkeypatch.chdir(path.parent)
    for load in (zyxc.compile, InferenceSession):
        with pytest.raises(ValueError, match="give the model's path"):
            load(path.read_bytes(), budget=0)
