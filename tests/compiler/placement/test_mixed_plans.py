"""Plans for a CPU and a GPU together: where their kernels go, and that they run right on the emulated GPU."""

import random
from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from compiling import MadeUpProfiler, document, error, evaluate, without_nvrtc
from emulated_gpu import EmulatedGpu
from fuzzer.generator import random_case
from network_cases import quantized_blocks

import zyxc
from zyxc._api.program import make_program
from zyxc._cli.explain_command import explain_program
from zyxc.compiler.greedy import compile_greedily
from zyxc.compiler.ir.canonical import canonicalize
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.options import Options
from zyxc.compiler.pipeline import compile_graph
from zyxc.compiler.placement.targets import choose_target
from zyxc.compiler.plan import Transfer
from zyxc.compiler.plan.file import decode_plan, encode_plan
from zyxc.compiler.profiler import Checker, GpuInstruments, Timing
from zyxc.compiler.target import Target
from zyxc.runtime.cuda.device import emulating
from zyxc.runtime.host.targets import host_target
from zyxc.runtime.profiling.kernel_runner import CpuRunner
from zyxc.server.explain.page import render_page
from zyxc.server.explain.text import kernel_facts, plan_facts

GPU = Target("cuda", "sm_90")
BOTH = replace(host_target(), threads=2).beside(GPU)


@pytest.fixture
def gpu():
    with emulating(gpu := EmulatedGpu()):
        yield gpu


class MadeUpLink:
    hardware = "made up"

    def __init__(self, latency, bandwidth=1e4):
        self.latency, self.bandwidth = latency, bandwidth

    def time_transfer(self, nbytes, to):
        return Timing(self.latency + nbytes / self.bandwidth, 0.0, 5)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def build(graph, target=BOTH, times=None, link=None, is_greedy=False, checker=None):
    """`times(kind, device)` is a kernel's time, whatever its schedule. The plan has been through its file."""
    named = read_graph(graph)
    canonical = canonicalize(named.graph)
    watch = times and MadeUpProfiler(lambda trial: times(trial.code.name.split("_")[0], trial.code.device))
    instruments = {"checker": checker, "gpu": GpuInstruments(watch, transfers=link)}
    with without_nvrtc():
        if is_greedy:
            plan = compile_greedily(canonical.graph, target)
        else:
            plan = compile_graph(canonical.graph, target, Options(budget=1000.0), watch, **instruments)
    assert decode_plan(encode_plan(plan))[0] == plan
    return make_program(plan, named, canonical, plan.report)


def placed(graph, **devices):
    for entry in graph["inputs"] + graph["nodes"]:
        if entry["name"] in devices:
            entry["device"] = devices[entry["name"]]
    return graph


def devices(program):
    return [kernel["device"] for kernel in program.report["kernels"]]


def reasons(program):
    return [kernel["placement"]["reason"] for kernel in program.report["kernels"]]


def moves(program, stage="call"):
    return [(each["to"], each["bytes"]) for each in program.report["transfers"] if each["stage"] == stage]


def assert_right(program, graph, inputs):
    results = program(inputs)
    for name, expected in evaluate(graph, inputs).items():
        assert error(results[name], expected) < 1e-5


def layers(size, count=2):
    """Too large to run: only its shapes matter."""
    inputs = {name: np.broadcast_to(np.float32(0), (size, size)) for name in ("h0", *map(str, range(count)))}
    nodes = [[(f"m{n}", "matmul", [f"h{n}", str(n)]), (f"h{n + 1}", "tanh", [f"m{n}"])] for n in range(count)]
    return document(inputs, [node for layer in nodes for node in layer], frozen=set(inputs) - {"h0"})


X = {"x": normal(24, 16), "w": normal(16, 16)}
STEPS = [
    ("a", "matmul", ["x", "w"]),
    ("b", "sort", ["a"], {"axis": 0}),
    ("c", "cumulative_sum", ["b"], {"axis": 1}),
]
KINDS = ("contraction", "sort", "map", "scan")


def test_tiny_work_stays_on_the_cpu():
    program = build(layers(8))
    assert (set(devices(program)), program.report["transfers"]) == ({"cpu"}, [])
    assert program.report["fused_for"] == "cpu"


def test_heavy_work_moves_and_its_weights_move_at_bind():
    program, nbytes = build(layers(1024)), 4 << 20
    assert (set(devices(program)), program.report["fused_for"]) == ({"cuda"}, "cuda")
    assert moves(program) == [("cuda", nbytes), ("cpu", nbytes)]
    assert moves(program, "prepare") == [("cuda", nbytes)] * 2
    costs = [cost for kernel in program.report["kernels"] for cost in kernel["placement"]["costs"].values()]
    assert {cost["cost"] for cost in costs} == {program.report["link"]["cost"]} == {"estimated"}


def test_a_dear_transfer_keeps_heavy_work_on_the_cpu():
    program = build(layers(1024), link=MadeUpLink(10, bandwidth=10))
    assert (set(devices(program)), set(reasons(program))) == ({"cpu"}, {"transfers"})
    assert program.report["link"]["cost"] == "measured"
    assert program.report["link"]["to"]["cpu"] == pytest.approx({"latency": 10.8, "bandwidth": 10})


def test_a_small_memory_keeps_work_on_the_cpu():
    """It has room for two of the weights beside a layer's input and result."""
    program = build(layers(1024, 4), replace(BOTH, gpu_bytes=19 << 20))
    assert sorted(zip(devices(program), reasons(program), strict=True)) == (
        [("cpu", "memory")] * 2 + [("cuda", "faster")] * 2
    )
    assert program._plan.gpu_prepared_bytes + program._plan.call.gpu_arena_bytes <= 19 << 20


def test_pins_that_cannot_fit_are_an_error():
    with pytest.raises(zyxc.Error, match=r"need 12,582,912 bytes.*GPU's 1,048,576"):
        build(placed(layers(1024), m0="cuda"), replace(BOTH, gpu_bytes=1 << 20))


@pytest.mark.parametrize("seed", range(6))
def test_with_a_table_of_costs_the_plan_is_the_best_of_all_placements(seed):
    draw = random.Random(seed)
    table = {key: 10 ** draw.uniform(1, 3) for key in product(KINDS, ("cpu", "cuda"))}
    link = MadeUpLink(10 ** draw.uniform(0, 2.5), 1e9)
    report = build(document(X, STEPS, frozen=["w"]), times=lambda *key: table[key], link=link).report
    kinds = [kernel["kind"] for kernel in report["kernels"]]
    assert (kinds[:2], kinds[-1]) == (["contraction", "sort"], "scan")

    def total(choice):
        reads = [("x",), (0,), (0, 1), (2,)] if len(kinds) == 4 else [("x",), (0,), (0, 1)]
        at = {"x": "cpu", **dict(enumerate(choice))}
        crossing = {
            array for device, own in zip(choice, reads, strict=True) for array in own if at[array] != device
        }
        return sum(map(table.get, zip(kinds, choice, strict=True))) + link.latency * (
            len(crossing) + (choice[-1] == "cuda")
        )

    best = min(product(("cpu", "cuda"), repeat=len(kinds)), key=total)
    assert tuple(kernel["device"] for kernel in report["kernels"]) == best
    assert report["microseconds"] == pytest.approx(total(best), abs=0.01)
    assert {cost["cost"] for k in report["kernels"] for cost in k["placement"]["costs"].values()} == {
        "measured"
    }


@pytest.mark.parametrize("is_greedy", [False, True])
def test_nodes_that_are_pinned_apart_share_no_kernel_even_if_they_are_equal(gpu, is_greedy):
    nodes = [("a", "exp", ["x"]), ("b", "exp", ["x"]), ("c", "tanh", ["b"]), ("d", "add", ["a", "c"])]
    graph = placed(document({"x": X["x"]}, nodes), a="cpu", b="cuda", c="cuda", d="cpu")
    program = build(graph, is_greedy=is_greedy)
    ops = {(k["device"], op) for k in program.report["kernels"] for op in k["ops"]}
    assert ops == {("cpu", "exp"), ("cuda", "exp"), ("cuda", "tanh"), ("cpu", "add")}
    assert sorted(devices(program)) == ["cpu", "cuda"]
    assert set(reasons(program)) == {"pinned"}
    assert_right(program, graph, {"x": X["x"]})


def test_a_pin_holds_for_what_rules_make_of_its_nodes(gpu):
    inputs = {"a": normal(64, 2), "b": normal(2, 64), "v": normal(64, 1)}
    nodes = [("ab", "matmul", ["a", "b"]), ("y", "matmul", ["ab", "v"]), ("z", "sin", ["y"])]
    graph = placed(document(inputs, nodes), ab="cuda", y="cuda")
    program = build(graph)
    assert "matmul-associate" in program.report["rules"]
    assert all((k["device"] == "cpu") == ("sin" in k["ops"]) for k in program.report["kernels"])
    assert_right(program, graph, inputs)


@pytest.mark.parametrize("seed", range(6))
def test_any_pins_and_homes_give_the_right_results(gpu, seed):
    nodes = [
        ("v", "multiply", ["w", 1]),
        ("u", "tanh", ["v"]),
        ("a", "matmul", ["x", "u"]),
        ("b", "softmax", ["a"]),
        ("n", "subtract", ["b", "x"]),
        ("same", "multiply", ["n", 1]),
        ("s", "sum", ["a"], {"axis": 1}),
        ("none", "slice", ["a"], {"axis": 0, "stop": 0}),
        ("i", "arange", [], {"stop": 16, "dtype": "float32"}),
        ("k", "constant", [], {"value": list(range(3, 19)), "dtype": "float32"}),
        ("ik", "add", ["i", "k"]),
        ("y", "add", ["same", "ik"]),
    ]
    draw = random.Random(seed)
    names = [*X, *(node[0] for node in nodes)]
    pins = {name: draw.choice(("cpu", "cuda")) for name in draw.sample(names, 9)}
    graph = placed(document(X, nodes, ["y", "s", "same", "n", "u", "x", "none", "k"], ["w"]), **pins)
    assert_right(build(graph, is_greedy=seed % 3 == 0), graph, X)


def test_outputs_follow_a_changing_input_a_pin_or_their_donor():
    def on_gpu(donate=None, **devices):
        graph = document(X, [("a", "matmul", ["x", "w"]), ("b", "exp", ["x"])], ["a", "b"], ["w"])
        graph["inputs"][0] |= {"donate": donate} if donate else {}
        return build(placed(graph, **devices))._plan.gpu_outputs

    assert on_gpu() == on_gpu(w="cuda") == on_gpu("b", b="cuda") == set()
    assert on_gpu(x="cuda") == {0, 1}
    assert on_gpu(b="cuda") == on_gpu(x="cuda", a="cpu") == {1}


def test_weights_move_once_and_named_sizes_move_only_what_a_call_has(gpu):
    graph = placed(
        document(X, [*STEPS[:2], ("c", "add", ["a", "b"])], frozen=["w"]), a="cuda", b="cpu", c="cpu"
    )
    graph["sizes"], graph["inputs"][0]["shape"][0] = {"n": {"min": 1, "max": 64, "typical": 8}}, "n"
    model = build(graph).bind({"w": X["w"]})
    assert moves(model) == [("cuda", 8 * 64), ("cpu", 8 * 64)]
    for rows in (1, 37, 5):
        x, uploads = normal(rows, 16), gpu.counts["upload"]
        assert error(model({"x": x})["c"], x @ X["w"] + np.sort(x @ X["w"], 0)) < 1e-5
        assert gpu.counts["upload"] == uploads + 1


@pytest.mark.parametrize(("gatherer", "adder"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_a_donor_is_written_only_after_its_readers_and_never_if_an_index_is_bad(gpu, gatherer, adder):
    x, i = normal(24, 16), np.array([3, -1])
    nodes = [("y", "add", ["x", 1]), ("z", "multiply", ["y", "x"]), ("t", "take", ["x", "j"], {"axis": 0})]
    graph = document({"x": x, "i": i}, [("j", "negative", ["i"]), *nodes], ["y", "z", "t"])
    graph["inputs"][0]["donate"] = "y"
    program, given = build(placed(graph, j=gatherer, t=gatherer, y=adder, z="cpu")), x.copy()
    with pytest.raises(IndexError):
        program({"x": given, "i": np.array([0, 25])})
    np.testing.assert_array_equal(given, x)
    results = program({"x": given, "i": i})
    for name, expected in {"y": x + 1, "z": (x + 1) * x, "t": x[-i]}.items():
        np.testing.assert_array_equal(results[name], expected)


@pytest.mark.parametrize("is_greedy", [False, True])
def test_a_gpu_alone_moves_only_checks_and_inputs_that_live_on_the_cpu(gpu, is_greedy):
    inputs = {"x": X["x"], "i": np.array([3, -1])}
    graph = placed(document(inputs, [("y", "take", ["x", "i"], {"axis": 0})]), i="cpu")
    program = build(graph, GPU, is_greedy=is_greedy)
    assert (set(devices(program)), moves(program)) == ({"cuda"}, [("cuda", 16), ("cpu", 8)])
    assert (program._plan.gpu_inputs, program._plan.gpu_outputs) == ({0}, {0})
    assert sum(isinstance(step, Transfer) for step in program._plan.call.steps) == 2
    assert_right(program, graph, inputs)
    with pytest.raises(IndexError):
        program(inputs | {"i": np.array([0, 24])})


def test_a_kernel_is_checked_only_by_its_own_devices_runner():
    program = build(placed(document(X, STEPS), a="cuda"), checker=Checker(CpuRunner(), set()))
    assert {(k["device"], k["check"]) for k in program.report["kernels"]} == {
        ("cuda", "unchecked"),
        ("cpu", "passed"),
    }


def test_explain_gives_each_decision_with_both_costs():
    def times(kind, device):
        return 10 if (kind == "contraction") == (device == "cuda") else 500

    program = build(document(X, STEPS, frozen=["w"]), times=times, link=MadeUpLink(7))
    explanation = explain_program(program)
    facts = [
        *plan_facts(explanation),
        *(fact for kernel in explanation.kernels for fact in kernel_facts(kernel, 9)),
    ]
    page = render_page(explanation, "graph")
    for label, start in [
        ("Device", "cuda, as it is faster there: 500.0 us on cpu, measured; 10.0 us on cuda, measured"),
        ("Device", "cpu, as it is faster there: 10.0 us on cpu, measured; 500.0 us on cuda, measured"),
        ("Link", "7.0 us and 10 GB/s to cuda"),
        ("Transfers", "1.5 KiB to cuda, about 7.2 us, before contraction_"),
        ("Transfers", "1 KiB in 1 transfer, once at bind"),
    ]:
        assert any(fact[0] == label and fact[1].startswith(start) for fact in facts), facts
        assert start in page
    assert "devices" in {each.reason for kernel in explanation.kernels for each in kernel.not_fused}


def test_two_targets_become_one_and_one_alone_refuses_the_others_pins():
    graph, cpu = read_graph(document(X, STEPS)).graph, BOTH.on("cpu")
    assert choose_target(graph, [GPU, cpu]) == choose_target(graph, [BOTH]) == BOTH
    for target, pins, cause in [
        ([cpu], {"a": "cuda"}, "pins work to cuda"),
        ([GPU], {"a": "cpu"}, "pins work to cpu"),
        ([cpu], {"x": "cuda"}, "lives on cuda"),
        ([BOTH, Target("cuda", "sm_80")], {}, "one target for each device"),
    ]:
        with pytest.raises(zyxc.Error, match=cause):
            choose_target(read_graph(placed(document(X, STEPS), **pins)).graph, target)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_with_random_pins_and_timings_agree_with_the_reference(gpu, seed):
    case, draw = random_case(seed, plain=True), random.Random(seed)
    names = [entry["name"] for entry in case.document["inputs"] + case.document["nodes"]]
    pins = {name: draw.choice(("cpu", "cuda")) for name in names if draw.random() < 0.3}
    table = defaultdict(lambda: 10 ** draw.uniform(0, 3))
    program = build(placed(case.document, **pins), times=lambda *key: table[key], is_greedy=seed % 4 == 3)
    case.check(lambda call: program(call.inputs))


def test_quantised_weights_that_both_devices_read_reach_the_gpu_as_they_are(gpu):
    args, matrix = quantized_blocks(256, 250, 4, 32, zero_points="uint8")
    x = dict(zip("qszx", [*args, normal(3, 256)], strict=True))
    nodes = [
        ("w", "dequantize", list("qsz"), {"shape": [256, 250], "bits": 4, "block": 32}),
        ("t", "matrix_transpose", ["w"]),
        ("h", "matmul", ["x", "w"]),
        ("y", "matmul", ["h", "t"]),
    ]
    program = build(placed(document(x, nodes, frozen="qsz"), h="cuda", y="cpu"))
    plan = program._plan
    assert error(program(x)["y"], x["x"].astype(np.float64) @ matrix @ matrix.T) < 1e-6
    assert plan.gpu_prepared_bytes + plan.call.gpu_arena_bytes < matrix.size
