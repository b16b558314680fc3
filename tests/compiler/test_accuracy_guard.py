"""Where the written form gives a good finite answer, so does a plan, and on ordinary inputs it keeps its gains."""

import ml_dtypes
import numpy as np
import pytest
import torch
from compiling import ARM, BACK_ENDS, compile_document, document, error, run

import zyxc

N = 256
rng = np.random.default_rng(0)


def floats(values, dtype=np.float32):
    return np.array(values, dtype)


def whole(*shape):
    return rng.integers(-3, 4, shape).astype(np.float64)


def differences(n):
    return np.eye(n) - np.roll(np.eye(n), 1, axis=1)


def chain_inputs(kind, dtype):
    """Of `a @ b @ c`, which is far cheaper from the right."""
    info = np.finfo(dtype)
    huge, offset = 2.0 ** (0.6 * info.maxexp), 2.0 ** (info.nmant - 1)
    a, b, c = (rng.uniform(0.5, 1, shape) for shape in ((N, N), (N, N), (N, 2)))
    by_row = np.where(np.arange(N) % 2, 1, 1 / huge)
    arrays = {
        "ordinary": (a - 0.75, b - 0.75, c),
        "zeros": (a, b, 0 * c),
        "sparse": (a * (a > 0.999), b * (np.arange(N) % 3 == 0)[:, None], c * [0, 1e-9]),
        "badly scaled": ((a - 0.75) / by_row, (b - 0.75) * by_row[:, None], c),
        "overflow": (a / huge, b * huge, c * huge),
        "underflow": (a * huge, b / huge, c / huge),
        "underflow in some rows": (a / by_row, b * by_row[:, None], c / huge),
        "offset": (differences(N), whole(N, N) + offset, c),
        "offset on both sides": (differences(N), whole(N, N) + offset, c - np.roll(c, 1, axis=0)),
        "offset beside a NaN": (np.vstack([differences(N)[1:], [np.nan] * N]), whole(N, N) + offset, c),
        "NaN": (np.vstack([a[1:], [np.nan] * N]), b, c),
    }[kind]
    return {name: x.astype(dtype) for name, x in zip("abc", arrays, strict=True)}


CHAIN = [("p", "matmul", ["a", "b"]), ("y", "matmul", ["p", "c"])]
HARMLESS = ["ordinary", "zeros", "sparse", "badly scaled", "NaN"]
HARMFUL = [
    "overflow",
    "underflow",
    "underflow in some rows",
    "offset",
    "offset on both sides",
    "offset beside a NaN",
]


def assert_as_written(actual, inputs):
    a, b, c = (inputs[name].astype(np.longdouble) for name in "abc")
    expected = a @ b @ c
    assert np.array_equal(np.isnan(actual), np.isnan(expected))
    size = np.nanmax(np.abs(expected)) or 1
    assert (
        error(np.nan_to_num(actual / size), np.nan_to_num(expected / size)) < 100 * np.finfo(actual.dtype).eps
    )


def worth_regrouping(graph, target):
    """A GPU gains only from larger matrices than its emulator is quick for, so there they have a named size."""
    if target.startswith("cuda"):
        graph["sizes"] = {"n": {"min": 1, "max": 4096, "typical": 4096}}
        for spec in graph["inputs"]:
            spec["shape"] = ["n" if size == N else size for size in spec["shape"]]
    return compile_document(graph, target)


def has_tripped(program):
    return program._executable._unguarded is not None


@pytest.mark.parametrize(
    ("target", "dtype", "frozen"),
    [
        ("cpu", "float32", ""),
        ("cpu", "float64", "a"),
        ("cpu", "float32", "bc"),
        ("cuda:sm_90", "float32", ""),
    ],
)
def test_a_chain_is_regrouped_and_runs_as_written_only_where_that_would_do_harm(target, dtype, frozen):
    program = worth_regrouping(document(chain_inputs("ordinary", dtype), CHAIN, frozen=frozen), target)
    assert "matmul-associate" in program.report["explanation"]["rewrites"]
    for kind in (*HARMLESS, *HARMFUL):
        inputs = chain_inputs(kind, dtype)
        assert_as_written(program(inputs)["y"], inputs)
        assert has_tripped(program) == (kind in HARMFUL), kind


@pytest.mark.parametrize("target", [*BACK_ENDS, ARM])
def test_a_guard_trips_before_a_donated_input_is_overwritten(target):
    graph = document(
        chain_inputs("ordinary", "float32"), [*CHAIN, ("z", "add", ["y", "c"]), ("d", "negative", ["a"])]
    )
    graph["outputs"], graph["inputs"][0]["donate"], graph["inputs"][2]["donate"] = ["z", "d"], "d", "z"
    program = worth_regrouping(graph, target)
    for kind in ("ordinary", "offset"):
        inputs = chain_inputs(kind, "float32")
        a, b, c = (x.astype(np.float64) for x in inputs.values())
        outputs = program(inputs)
        assert error(outputs["z"], a @ b @ c + c) < 1e-5
        assert np.array_equal(outputs["d"], -a)
    assert has_tripped(program)


def test_an_inaccurate_value_raises_no_error_as_an_index():
    inputs = chain_inputs("overflow", "float32") | {"t": floats(np.arange(N * 2).reshape(N, 2))}
    scaled = ("s", "multiply", ["y", 2.0**-90])
    nodes = [
        *CHAIN,
        scaled,
        ("i", "astype", ["s"], {"dtype": "int64"}),
        ("j", "reshape", ["i"], {"shape": [-1]}),
    ]
    nodes += [("k", "take", ["t", "j"], {"axis": 0}), ("u", "negative", ["t"])]
    graph = document(inputs, nodes, ["k", "u"])
    graph["inputs"][3]["donate"] = "u"
    expected = run(inputs, nodes, ["k"], numerics="strict")[0]
    program = compile_document(graph)
    assert np.array_equal(program(inputs)["k"], expected)
    assert has_tripped(program)


def test_a_saved_plan_with_named_sizes_is_guarded_too(tmp_path):
    inputs = chain_inputs("offset", "float32")
    graph = document(inputs, CHAIN, frozen="c") | {"sizes": {"n": {"min": 0, "max": N, "typical": N}}}
    graph["inputs"][0]["shape"][0] = "n"
    zyxc.compile(graph, budget=0).bind({"c": inputs["c"]}).save(tmp_path / "chain.zyxc", weights=True)
    program = zyxc.load(tmp_path / "chain.zyxc")
    assert program({"a": inputs["a"][:0], "b": inputs["b"]})["y"].shape == (0, 2)
    assert not has_tripped(program)
    inputs["a"] = inputs["a"][:77]
    assert_as_written(program({"a": inputs["a"], "b": inputs["b"]})["y"], inputs)
    assert has_tripped(program)


def on_a_tape(function):
    def call(*arrays):
        with zyxc.Tape(budget=0):
            y = function(*map(zyxc.asarray, arrays))
        return y.numpy()

    return call


def through_torch(function):
    compiled = torch.compile(function, backend="zyxc", options={"budget": 0})
    return lambda *arrays: compiled(*map(torch.from_numpy, arrays)).numpy()


@pytest.mark.parametrize(
    "front_end", [lambda f: zyxc.jit(f, budget=0, fallback=False), on_a_tape, through_torch]
)
def test_every_front_end_is_guarded(front_end):
    chain = front_end(lambda a, b, c: a @ b @ c)
    for kind in ("ordinary", "offset", "ordinary", "overflow"):
        inputs = chain_inputs(kind, "float32")
        assert_as_written(chain(*inputs.values()), inputs)


OFFSET = whole(N, N) + 2**22
WRITTEN = {
    "a scale before a matmul": (lambda x, w: (x * 1e-3) @ w, [[1e20] * 2] * 2, [[1e20] * 2] * 2),
    "a small chain of extremes": (lambda a, b: a @ b @ b, [[1e-20] * 2] * 2, [[1e20] * 2] * 2),
    "a small difference": (
        lambda a, b, c: a @ b @ c,
        [[1, -1], [-1, 1]],
        [[1e7 + 1, 1e7], [1e7, 1e7]],
        [[0.7], [0.7]],
    ),
    "an einsum of extremes": (
        lambda a, b, c: np.einsum("ij,jk,kl", a, b, c),
        np.full((9, 9), 1e-20),
        np.full((9, 9), 1e20),
        np.full((9, 1), 1e20),
    ),
    "differences beside one row that keeps the offset": (
        lambda x, c: np.tanh(floats(np.eye(N) - np.eye(N, k=-1)) @ x @ c / 50),
        OFFSET,
        rng.uniform(size=(N, 1)),
    ),
    "an offset in two rows alone": (
        lambda d, x, c: d @ x @ c,
        np.vstack([differences(8 * N)[0], np.eye(8 * N)[2:]]),
        whole(8 * N, N) + 2**22 * (np.arange(8 * N) < 2)[:, None],
        rng.uniform(size=(N, 1)),
    ),
    "one of a batch that underflows": (
        lambda a, b, c: np.log(a @ b @ c),
        *(np.ones((2, N, n)) * [[[1]], [[size]]] for n, size in ((N, 1e25), (N, 1e-25), (1, 1e-25))),
    ),
    "a scale after a difference": (lambda x: x @ floats(differences(N)) * 0.7, OFFSET),
    "scales for each column": (lambda x: x @ floats(differences(N)) * floats(np.linspace(1, 2, N)), OFFSET),
    "a mean of differences": (lambda x, d: (x @ d).mean(0), OFFSET, differences(N)),
    "sums of differences": (lambda d, x: (d @ x).sum(1), differences(N), OFFSET),
    "a scale within a chain": (
        lambda a, c: (a @ a * 1e-30) @ c,
        np.full((N, N), 1e10),
        np.full((N, 1), 1e20),
    ),
    "a common factor": (lambda x, v, w: x @ v + x @ w, np.eye(N) / 4, np.eye(N) * 3e38, np.eye(N) * 3e38),
    "a sum of outer products": (
        lambda u, v: (u[:, None] * v).sum(0),
        np.full(N, 1e37),
        np.full(8 * N, 1e-30),
    ),
    "an update that cancels": (
        lambda x, w, a, b: x @ (w + a @ b),
        rng.uniform(size=(2, N)),
        whole(N, N) - 2**22,
        np.full((N, 1), 2**11),
        np.full((1, N), 2**11),
    ),
    "a chain that is written both ways": (
        lambda d, x, c: np.stack([d @ x @ c, 0 * (d @ (x @ c))]),
        differences(N),
        OFFSET,
        np.full((N, 1), 0.7),
    ),
    "a product that is also written elsewhere": (
        lambda d, x, c: np.stack([d @ x @ c, 0 * (x @ c)]),
        differences(N),
        OFFSET,
        differences(N) @ rng.uniform(size=(N, 1)),
    ),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_rewrite_keeps_a_good_answer(name):
    function, *arrays = WRITTEN[name]
    arrays = list(map(floats, arrays))
    expected = function(*(x.astype(np.float64) for x in arrays))
    assert error(zyxc.jit(function, budget=0, fallback=False)(*arrays), expected) < 1e-5


SIGNED = {
    "x + 0": lambda x: x + 0,
    "0 + x": lambda x: 0 + x,
    "x + -0.0": lambda x: x + -0.0,
    "a sum of one term": lambda x: x[:, :1].sum(1),
    "a sum of copies": lambda x: np.broadcast_to(x[0], (N, N)).sum(0),
    "pads": lambda x: np.pad(x[0], (0, N)) + np.pad(x[1], (N, 0)),
    "a one-hot product": lambda x: np.eye(N, dtype=np.float32)[np.argsort(x[0])] @ x,
    "a diagonal matrix": lambda x: np.diag(x[0]) @ -x,
    "a scaled chain": lambda x: (x @ x * -3) @ x[:, :1],
}


@pytest.mark.parametrize("name", SIGNED)
def test_a_zero_keeps_its_sign(name):
    x = np.full((N, N), -0.0, np.float32)
    actual, expected = zyxc.jit(SIGNED[name], budget=0, fallback=False)(x), SIGNED[name](x)
    assert np.array_equal(np.signbit(actual), np.signbit(expected))


@pytest.mark.parametrize("target", BACK_ENDS)
@pytest.mark.parametrize(("size", "keys"), [(3e38, 512), (3e38, "keys"), (1e-35, "keys")])
def test_attention_takes_values_at_the_ends_of_the_range(target, size, keys):
    q, k = (rng.standard_normal((n, 16), np.float32) / 4 for n in (512, 512))
    inputs = {"q": q, "k": k.T.copy(), "v": floats(rng.uniform(0.5, 1, (512, 16)) * size)}
    graph = document(
        inputs, [("s", "matmul", ["q", "k"]), ("p", "softmax", ["s"]), ("y", "matmul", ["p", "v"])]
    )
    graph["sizes"] = {"keys": {"min": 1, "max": 2**24, "typical": 4096}}
    graph["inputs"][1]["shape"][1] = graph["inputs"][2]["shape"][0] = keys
    graph["inputs"][0]["shape"][0], graph["sizes"]["rows"] = (
        "rows",
        {"min": 1, "max": 2**14, "typical": 2**14},
    )
    program = compile_document(graph, target)
    assert "attend" in program.report["explanation"]["rewrites"]
    weights = np.exp(q.astype(np.float64) @ k.T)
    assert error(program(inputs)["y"], weights / weights.sum(1, keepdims=True) @ inputs["v"]) < 1e-5


@pytest.mark.parametrize(("pixel", "weight"), [(3e38, 1e-3), (1e-3, 3e38), (1e-34, 1)])
def test_winograds_form_takes_values_at_the_ends_of_the_range(pixel, weight):
    x, w = rng.uniform(0.5, 1, (1, 64, 32, 32)) * pixel, rng.uniform(0.5, 1, (64, 64, 3, 3)) * weight
    inputs = {"x": floats(x), "w": floats(w)}
    program = compile_document(document(inputs, [("y", "conv2d", ["x", "w"])], frozen="w"))
    assert "convolve-winograd" in program.report["explanation"]["rewrites"]
    expected = torch.nn.functional.conv2d(torch.from_numpy(x), torch.from_numpy(w)).numpy()
    assert error(program(inputs)["y"], expected) < 1e-5


@pytest.mark.parametrize("kind", ["trained", "bfloat16", "differences"])
def test_winograds_form_gives_way_to_filters_that_are_exact_on_data_with_an_offset(kind):
    x, w = whole(1, 64, 32, 32) + 2**23, rng.standard_normal((64, 64, 3, 3))
    if kind == "differences":
        w = np.einsum("ij,hw->ijhw", np.eye(64), [[0, 0, 0], [-1, 1, 0], [0, 0, 0]])
    inputs = {"x": floats(x), "w": floats(w.astype(ml_dtypes.bfloat16) if kind == "bfloat16" else w)}
    program = compile_document(document(inputs, [("y", "conv2d", ["x", "w"])], frozen="w"))
    assert "convolve-winograd" in program.report["explanation"]["rewrites"]
    expected = torch.nn.functional.conv2d(*(torch.from_numpy(each).double() for each in inputs.values()))
    assert error(program(inputs)["y"], expected) < 1e-5
    assert has_tripped(program) == (kind == "differences")


def test_a_small_gain_is_not_worth_a_guard():
    inputs = {
        name: np.ones(shape, np.float32)
        for name, shape in zip("abc", [(512, 512)] * 2 + [(512, 384)], strict=True)
    }
    report = compile_document(document(inputs, CHAIN)).report
    assert "matmul-associate" in report["rules"]
    assert not any(kernel["guard"] for kernel in report["kernels"])
