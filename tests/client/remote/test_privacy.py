"""No number from an argument, from state or from a model's weights reaches a real server or its store."""

import dataclasses
import json
import math
import re
from contextlib import suppress

import httpx
import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import load_file
from saved_files import split_plan
from service_harness import Shell
from wiretap import decodings, relay_to

import zyxc
from zyxc import nn, optim

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
MARKS = (71002.5 + 37 * np.arange(64)).tolist()
OTHERS = np.full(64, 83001.25).tolist()
"""Unlike the marks they are all equal, which must not show in a graph either."""
GAIN = 1.0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("server"))
    process = shell.start("serve", "--port", 0, ZYXC_LOG="error")
    try:
        yield re.search(r"http://[\d.:]+", process.stderr.readline())[0], shell.home
    finally:
        process.terminate()
        shell.finish(process)


@pytest.fixture
def sent(server, tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ZYXC_REQUIRE_SERVER", "1")
    with relay_to(server[0]) as (url, record):
        monkeypatch.setenv("ZYXC_SERVER", url)
        yield record


def marks_in(data):
    """The marks, and their whole parts, as decimals or as the bytes of a float."""
    views = b"\n".join(decodings(data))
    numbers = np.array([float(x) for x in re.findall(rb"(?<![\w.])\d{5}\.\d+|(?<=: )\d{5}\b", bytes(data))])
    return [
        mark
        for mark in MARKS
        if (abs(numbers - mark) <= 0.5).any()
        or any(np.array(mark, dtype).tobytes() in views for dtype in ("<f4", "<f8", ">f8"))
    ]


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-7)


@dataclasses.dataclass
class Config:
    eps: float
    table: dict


def through_jit(s, folder):
    globals()["GAIN"] = s[0]
    captured = s[1]

    def f(x, count, scalar, items, config, fixed, read, default=s[2]):
        return [
            x * GAIN + captured - default + count + scalar,
            x[0, :2] * np.array(items) + items[1] + np.float32(config.eps) + config.table["rate"][0],
            x * math.sqrt(fixed) + np.full(4, fixed) + int(read),
            np.clip(x * 1e5, items[0], config.eps),
            np.pad(x, 1, constant_values=config.eps),
            (1 + x / 1e5) ** items[0],
            x[0] + np.arange(count, count + 4) + np.linspace(fixed, config.eps, 4),
            np.where(x > 0, fixed, x) * (len(x) * count),
        ]

    args = (
        X,
        int(s[3]),
        np.float32(s[4]),
        (s[5], s[6]),
        Config(s[7], {"rate": [s[8]]}),
        s[9],
        np.array(int(s[10])),
    )
    jitted = zyxc.jit(f, fallback=False, static_argnums=5, sizes={"x": ("rows", None)}, budget=0)
    assert_close(jitted(*args), f(*args))


def through_a_library_function(s, folder):
    multiply = zyxc.jit(np.multiply, fallback=False, budget=0)
    assert_close([multiply(X, 71002.5) if s is MARKS else multiply(X, 83001.25)], [X * s[0]])


def through_a_saved_trace(s, folder):
    zyxc.jit(lambda x, s: x / s).trace(X, s[0]).save(folder / "graph.json")
    zyxc.compile(folder / "graph.json", budget=0).save(folder / "plan.zyxc")
    program = zyxc.load(folder / "plan.zyxc")
    assert [x.name for x in program.inputs] == ["x"]
    assert_close(program({"x": X}).values(), [X / s[0]])


def through_a_tape(s, folder):
    def step(x):
        def loss(x):
            y = zyxc.layer_norm(x * s[0], eps=s[1]) + zyxc.leaky_relu(x, negative_slope=s[2])
            return zyxc.sum(zyxc.pad(y * y, [(1, 0), (0, 0)], value=s[3]) + zyxc.linspace(s[4], -s[5], 4))

        return zyxc.value_and_grad(loss)(x)

    expected = [each.numpy() for each in step(zyxc.asarray(X))]
    with zyxc.Tape(budget=0):
        results = step(zyxc.asarray(X))
    assert_close(results, expected)


def through_internal_ops(s, folder):
    norms = nn.Sequential(nn.BatchNorm1d(4, eps=s[0], momentum=1 / s[1]), nn.GroupNorm(2, 4, eps=s[2]))

    def step(x):
        return norms(x * 1e4), np.fmax(x, s[3]), np.linalg.norm(x, 1 + 1 / s[4], axis=1)

    expected = [each.numpy() for each in step(zyxc.asarray(X))]
    with zyxc.Tape(budget=0):
        results = step(zyxc.asarray(X))
    assert_close(results, expected)


def through_an_optimizer(s, folder):
    def trained(compiled):
        model = nn.LayerNorm(4, eps=s[0])
        optimizer = optim.AdamW(model, s[1], betas=(1 / s[2], 1 / s[3]), eps=s[4], weight_decay=1 / s[5])

        @compiled
        def step(x):
            with zyxc.Tape(budget=0) as tape:
                optimizer.step(tape.gradient(zyxc.sum(model(x) * x), model.parameters()))

        step(zyxc.asarray(X))
        return [x.numpy() for x in model.state_dict().values()]

    assert_close(trained(zyxc.jit(fallback=False, budget=0)), trained(lambda step: step))


class Scaler(torch.nn.Module):
    def __init__(self, s):
        super().__init__()
        self.gain, self.bounds = s[0], (s[1], s[2] + 9)
        self.norm = torch.nn.LayerNorm(4, eps=s[3])

    def forward(self, x, factor, count):
        y = self.norm(x * self.gain).clamp(-self.bounds[0], self.bounds[1]) * factor + count
        y = torch.nn.functional.pad(y, (1, 0), value=self.bounds[0])
        return y, x[0, :2] * torch.tensor(self.bounds), x[0] * torch.arange(count, count + 4)


def through_torch(s, folder):
    torch._dynamo.reset()
    module, args = Scaler(s), (torch.from_numpy(X), s[4], int(s[5]))
    compiled = torch.compile(module, backend="zyxc", options={"budget": 0, "fallback": False})
    with torch.no_grad():
        assert_close(compiled(*args), module(*args))


def through_torchs_dynamic_numbers(s, folder):
    def f(x, count, factor):
        return x * count + factor

    torch._dynamo.reset()
    compiled = torch.compile(f, backend="zyxc", dynamic=True, options={"budget": 0, "fallback": False})
    assert_close([compiled(torch.from_numpy(X), int(s[0]), s[1])], [f(X, int(s[0]), s[1])])


def through_torch_save(s, folder):
    module, args = Scaler(s), (torch.from_numpy(X), s[4], int(s[5]))
    zyxc.torch.save(module, args, folder)
    program = zyxc.compile(folder / "graph.json", budget=0).bind(load_file(folder / "weights.safetensors"))
    with torch.no_grad():
        assert_close(program({"x": X}).values(), module(*args))


def through_onnx(s, folder):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 19]>
        model (float[3, 4] x) => (float[3, 2] y, float[4, 4] padded, float[3, 4] z, int64[4] steps) {{
            listed = Constant <value_floats = [{s[0]}, {s[1]}]> ()
            single = Constant <value = float {{{s[2]}}}> ()
            logits = Gemm(x, weight, bias)
            folded = Mul(listed, single)
            y = Add(logits, folded)
            widths = Constant <value = int64[4] {{1, 0, 0, 0}}> ()
            padded = Pad(x, widths, border)
            wide = Mul(x, large)
            codes = QuantizeLinear(wide, scale, zero)
            z = DequantizeLinear(codes, scale, zero)
            steps = Range(start, stop, step)
        }}""")
    arrays = {
        "weight": np.float32(s[3:11]).reshape(4, 2),
        "bias": np.float32(s[11:13]) * (s is MARKS),
        "border": np.float32(s[13]),
        "scale": np.float32(s[14]),
        "zero": np.int8(7 if s is MARKS else 1),
        "large": np.float32(s[15] * 50),
        "start": np.int64(s[16]),
        "stop": np.int64(s[16] + 4),
        "step": np.int64(1),
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items()
    )
    onnx.save(model, folder / "model.onnx")
    program = zyxc.compile(folder / "model.onnx", budget=0)
    assert [x.name for x in program.inputs] == ["x"]
    assert_close(program({"x": X}).values(), ReferenceEvaluator(model).run(None, {"x": X}))


FRONT_ENDS = [value for name, value in list(globals().items()) if name.startswith("through_")]


@pytest.mark.parametrize("run", FRONT_ENDS, ids=lambda run: run.__name__)
def test_numbers_stay_with_the_client_and_others_hit_the_same_plan(run, server, sent, tmp_path):
    run(MARKS, tmp_path)
    assert b"POST /v1/compile" in sent
    assert marks_in(sent) == []
    for file in (server[1] / "store").iterdir():
        with suppress(FileNotFoundError):
            assert marks_in(file.read_bytes()) == []

    sent.clear()
    run(OTHERS, tmp_path)
    assert b"GET /v1/plans" in sent
    assert b"POST" not in sent


@pytest.mark.parametrize("front_end", ["jit", "torch"])
def test_a_literal_is_sent_and_the_search_finds_it(front_end, server, sent):
    def f(x, s):
        return x * 73333.5 + s

    if front_end == "jit":
        zyxc.jit(f, budget=0)(X, MARKS[0])
    else:
        torch.compile(f, backend="zyxc", options={"budget": 0})(torch.from_numpy(X[0]), MARKS[0])
    assert marks_in(sent) == [73333.5]


def test_a_server_refuses_a_private_constant_without_quoting_it(server):
    graph = zyxc.jit(lambda x, s: x * s).trace(X, MARKS[0]).to_dict()
    answer = httpx.post(f"{server[0]}/v1/compile", content=json.dumps({"graph": graph}))
    assert answer.status_code == 422
    assert "private constants" in answer.text
    assert marks_in(answer.content) == []


def kernels(function, *args):
    jitted = zyxc.jit(function, fallback=False, budget=0)
    jitted(*args)
    return [kernel["ops"] for kernel in jitted.programs[0].report["kernels"]]


def test_a_private_square_is_still_a_product():
    assert kernels(lambda x, p: x**p, X, 2) == [["multiply"]]


def test_a_gradient_shares_its_private_numbers_with_the_forward_pass():
    def f(x, s):
        return zyxc.value_and_grad(lambda x: zyxc.sum(zyxc.exp(zyxc.layer_norm(x * s, eps=s))))(x)

    nodes = zyxc.jit(f).trace(zyxc.asarray(X), 0.3).to_dict()["nodes"]
    assert [node["op"] for node in nodes if node["op"] in ("exp", "sqrt")] == ["sqrt", "exp"]


def test_arithmetic_on_private_scalars_takes_no_array(tmp_path):
    jitted = zyxc.jit(zyxc.grad(lambda x, s, t: zyxc.sum(x * x * s * t)), budget=0)
    x = np.ones((100, 100), np.float32)
    assert_close([jitted(x, 0.3, 7.0)], [x * 4.2])
    jitted.programs[0].save(tmp_path / "plan.zyxc")
    assert split_plan((tmp_path / "plan.zyxc").read_bytes())[0]["plan"]["prepared_bytes"] == 0


def test_attention_skips_masked_blocks_under_a_private_scale():
    def attend(q, k, v, keep, scale):
        return zyxc.softmax(np.where(keep, q @ k.T, -np.inf) * scale) @ v

    q, k, v = np.random.default_rng(0).standard_normal((3, 1500, 16), np.float32)
    jitted, keep = zyxc.jit(attend, fallback=False, budget=0), np.arange(1500) < 100
    expected = jitted(q, k, v, keep, 0.3)
    v[600:] = np.nan
    np.testing.assert_array_equal(jitted(q, k, v, keep, 0.3), expected)
    assert np.isfinite(expected.numpy()).all()


def test_a_float_that_is_used_twice_is_one_constant_but_two_equal_floats_are_two():
    def ops(*numbers):
        graph = zyxc.jit(lambda x, s, t: np.exp(x / s) / np.exp(x / t).sum() + np.exp(x / s)).trace(
            X, *numbers
        )
        return [node["op"] for node in graph.to_dict()["nodes"]]

    assert ops(0.3, 0.7).count("exp") == 2
    assert ops(0.3, float("0.3")) == ops(0.3, 0.7)
    assert ops(0.3, 0.3).count("exp") > 1
