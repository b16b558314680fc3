"""What an explanation says, of plans that were compiled under made-up timings or none."""

import json
from dataclasses import replace

import numpy as np
import pytest
from compiling import SAMPLES, MadeUpProfiler, compile_document, graph_of

import zyxc
from zyxc._cli.explain_command import explain_program
from zyxc.compiler.autotune.catalog import Loss
from zyxc.compiler.profiler import Timing
from zyxc.compiler.report.alternatives import Alternatives
from zyxc.server.explain import text, verdict
from zyxc.server.explain.gain import measured_gain
from zyxc.server.explain.line_text import statement
from zyxc.server.explain.listing import Line, LineKind, folded, totals
from zyxc.server.explain.page import render_page

ROOFLINE = {"flops": 1e5, "cache_bandwidth": 1e5, "memory_bandwidth": 1e4, "cache_bytes": 1 << 20}


ROW_SUMS = graph_of([("y", "sum", ["x"], {"axis": -1})], x=(1024, 512))
EXP_THEN_ADD = graph_of([("e", "exp", ["x"]), ("y", "add", ["e", "w"])], x=(512, 512), w=(512, 512))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))


def explain(graph, profiler=None, **report):
    program = compile_document(graph, profiler=profiler)
    program.report.update(report)
    return explain_program(program)


def explain_function(function, *args, budget=0):
    compiled = zyxc.jit(function, budget=0, fallback=False)
    compiled(*args)
    return explain_program(compiled.programs[-1], budget)


def losses(explanation):
    """Of the runners-up that are faster than their winners."""
    others = (each for kernel in explanation.kernels for each in kernel.runners_up)
    return {each["reason"] for each in others if each["microseconds"] < each["against"]}


def test_the_runner_up_and_the_share_of_the_roofline_follow_from_the_timings():
    [first] = explain(ROW_SUMS).kernels
    profiler = MadeUpProfiler(lambda trial: 300 if trial.code.name == first.name else 200)
    [kernel] = explain(ROW_SUMS, profiler, roofline=ROOFLINE).kernels
    assert first.share is None and kernel.microseconds == 200
    assert kernel.runners_up[0]["schedule"] != kernel.schedule and kernel.runners_up[0]["cost"] == "measured"
    least = 2**20 / 1e5 + (2**20 + 4096) / 1e4
    assert (kernel.bound, kernel.share) == ("memory", pytest.approx(least / 200, abs=1e-4))


def test_a_schedule_whose_lead_is_within_the_noise_says_so():
    [first] = explain(ROW_SUMS).kernels
    explanation = explain(
        ROW_SUMS, MadeUpProfiler(lambda trial: 200 if trial.code.name == first.name else 199)
    )
    assert explanation.kernels[0].name == first.name and losses(explanation) == {"noise"}


def test_a_fusion_whose_lead_is_within_the_noise_says_so():
    [fused] = explain(EXP_THEN_ADD).kernels
    profiler = MadeUpProfiler(lambda trial: 2000 if trial.code.name == fused.name else 990)
    explanation = explain(EXP_THEN_ADD, profiler)
    assert [kernel.name for kernel in explanation.kernels] == [fused.name] and losses(explanation) == {
        "noise"
    }


def test_a_fusion_that_the_model_prefers_and_that_lost_its_race_says_so(monkeypatch):
    [fused] = explain(EXP_THEN_ADD).kernels
    profiler = MadeUpProfiler(lambda trial: 9000 if trial.code.name == fused.name else 1000)
    # As if one kernel had no timing, so that the report compares the model's estimates.
    monkeypatch.setattr(Alternatives, "_timed", lambda self, launches: None)
    explanation = explain(EXP_THEN_ADD, profiler)
    assert len(explanation.kernels) == 2 and losses(explanation) == {"race"}


def test_every_reason_has_its_words():
    assert set(text._LOSSES) == {*Loss, None}


def test_the_totals_are_those_of_the_arithmetic_as_written_and_as_regrouped():
    explanation = explain(json.loads((SAMPLES / "low_rank.json").read_text()))
    n, r = 2048, 16
    assert totals(explanation.written) == (4, 4 * n * n * r + 2 * n * n, 4 * (7 * n * n + 4 * n * r))
    work = [line for line in explanation.chosen if not line.is_aside]
    assert sum(line.flops for line in work if "matmul" in line.ops) // (2 * n * r) in (
        n + 2 * r,
        n + 2 * r + 1,
    )
    assert explanation.gain.cost == "estimated" and explanation.gain.speedup > 2


def test_a_rule_that_only_removes_an_op_is_named_and_no_kernel_has_that_op():
    nodes = [("e", "exp", ["x"]), ("same", "multiply", ["e", 1]), ("y", "sin", ["same"])]
    explanation = explain(graph_of(nodes, x=(64,)))
    assert ("multiply-one", "x * 1 = x") in [(rule.name, rule.identity) for rule in explanation.rules]
    assert explanation.kernels[0].nodes == ["node 'e' (exp)", "node 'y' (sin)"]
    assert [line.results for line in explanation.written if line.is_eliminated] == [["same"]]


def test_ops_that_are_computed_in_another_layout_or_as_part_of_a_larger_one_are_not_called_eliminated():
    nodes = [("c", "conv2d", ["x", "f"]), ("r", "relu", ["c"]), ("y", "conv2d", ["r", "g"])]
    nodes += [("q", "matmul", ["a", "v"]), ("k", "matmul", ["a", "w"]), ("z", "multiply", ["q", "k"])]
    shapes = {
        "x": (1, 16, 8, 8),
        "f": (16, 16, 3, 3),
        "g": (16, 16, 1, 1),
        "a": (8, 64),
        "v": (64, 16),
        "w": (64, 16),
    }
    explanation = explain(graph_of(nodes, ["y", "z"], frozen="fgvw", **shapes))
    assert "matmul-merge" in explanation.rewrites
    assert not any(line.is_eliminated for line in explanation.written)
    assert statement(explanation.written[0]) == "c = conv2d(x, f)"
    assert ["node 'q' (matmul)", "node 'k' (matmul)"] in [launch.nodes for launch in explanation.launches]


def test_the_part_of_a_source_line_that_is_never_computed_is_shown_apart():
    a = np.ones((256, 256))
    explanation = explain_function(lambda a, b, c: np.tanh(a @ b @ c), a, a + 1, np.ones((256, 2)))
    lines = [(statement(line), line.is_eliminated) for line in explanation.written]
    assert lines == [("%1 = a @ b", True), ("output0 = tanh(%1 @ c)", False)]


def test_the_kernels_of_a_complex_graph_have_the_written_nodes():
    graph = graph_of([("p", "multiply", ["z", "z"]), ("y", "abs", ["p"])], z=(64,))
    graph["inputs"][0]["dtype"] = "complex64"
    explanation = explain(graph)
    assert (
        {"node 'y' (abs)"} <= set(explanation.kernels[0].nodes) <= {"node 'p' (multiply)", "node 'y' (abs)"}
    )
    assert not any(line.is_eliminated for line in explanation.written)


def test_a_formula_keeps_the_order_of_its_ops_and_names_what_it_uses_twice():
    nodes = [("d", "subtract", ["a", "b"]), ("e", "subtract", ["b", "d"]), ("y", "divide", ["e", "d"])]
    [line] = explain(graph_of(nodes, a=(64,), b=(64,))).chosen
    assert statement(line) == "y = (b - u1) / u1 where u1 = a - b"


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("xabcabcabcy", "x3(abc)y"),
        ("aaaabaaaabaaaab", "3(4(a)b)"),
        ("ababababxcdecdecde", "4(ab)x3(cde)"),
        ("aabcbc", "aabcbc"),
        ("", ""),
    ],
)
def test_repeated_blocks_are_folded_and_keep_their_totals(letters, expected):
    def spelled(lines):
        return "".join(line.formula or f"{line.count}({spelled(line.body)})" for line in lines)

    lines = [Line(LineKind.KERNEL, [f"t{n}"], letter, flops=ord(letter)) for n, letter in enumerate(letters)]
    assert spelled(folded(lines)) == expected
    assert totals(folded(lines)) == totals(lines)


@pytest.mark.parametrize(
    ("times", "claim", "cause"),
    [
        (
            (900, 700, 100),
            "9.0x as fast as written",
            "fusion gives 1.29x, and the choice of kernels by timing a further 7.0x",
        ),
        ((101, 100, 100), "About as fast as written", ""),
        ((100, 100, 150), "1.50x as slow as written", ""),
    ],
)
def test_a_measured_gain_is_claimed_only_beyond_the_noise(times, claim, cause):
    timings = {
        name: Timing(time, 0.01, 9) for name, time in zip(("unfused", "fused", "chosen"), times, strict=True)
    }
    explanation = replace(explain(EXP_THEN_ADD), gain=measured_gain(timings))
    assert verdict.headline(explanation).claim == claim
    sentences = verdict.main_cause(explanation)
    assert cause in sentences and ("Plain fusion" in sentences) == bool(cause)


def test_a_loop_that_the_data_ends_is_neither_run_on_made_up_inputs_nor_given_a_gain():
    def halve(x):
        while x.max() > 1:
            x = x / 2
        return x

    explanation = explain_function(halve, np.full(8, 9.0), budget=1)
    assert explanation.gain is None and "one step" in verdict.caveat(explanation)


def test_a_users_function_is_listed_by_its_name_and_not_called():
    def call(x):
        return zyxc.custom_call(np.sort, x, x + 1, name="my{sort}", microseconds=5)

    explanation = explain_function(call, np.ones(8), budget=1)
    assert explanation.gain is None
    for lines in (explanation.written, explanation.chosen):
        [line] = [line for line in lines if line.kind is LineKind.CALL]
        assert "= my{sort}(" in statement(line) and line.note == "its user's function"


def test_a_plan_without_kernels_has_a_page():
    graph = graph_of([("y", "exp", ["x"])], x=(0, 3))
    assert "A call runs no kernel" in render_page(explain(graph, roofline=ROOFLINE), "empty")


def test_a_plan_without_an_explanation_is_refused():
    program = compile_document(EXP_THEN_ADD)
    del program.report["explanation"]
    with pytest.raises(zyxc.Error, match="no explanation"):
        explain_program(program)
