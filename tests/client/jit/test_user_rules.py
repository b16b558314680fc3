"""A user's rule is tried, matched at any size, used only if it is faster, and kept apart from others' plans."""

import json
import pickle
import time

import numpy as np
import pytest
import torch
from command_line import RefusedError, command

import zyxc
import zyxc.torch
from zyxc.compiler.ir.canonical import canonicalize
from zyxc.compiler.user_rules.contests import Contests

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def kronecker(name="Kronecker"):
    return zyxc.Rule(
        name,
        lambda a, b, x: np.kron(a, b) @ x,
        lambda a, b, x: (a @ x.reshape(a.shape[1], -1) @ b.T).ravel(),
        example=[normal(2, 3), normal(4, 5), normal(15)],
    )


def layer(a, b, x):
    return np.tanh(np.kron(a, b) @ x / 40)


ARGS = normal(30, 40), normal(20, 50), normal(2000)


def report_of(function, args, *rules, **options):
    fast = zyxc.jit(function, rules=rules, fallback=False, **{"budget": 0, **options})
    np.testing.assert_allclose(fast(*args), function(*args), rtol=1e-3, atol=1e-3)
    return fast.programs[0].report


def uses(report):
    return report["explanation"]["rewrites"].keys() & report["user_rules"].keys()


def test_a_rule_is_timed_and_used_at_other_sizes_than_its_example_s():
    report = report_of(layer, ARGS, kronecker(), budget=5)
    assert uses(report) == {"Kronecker"}
    assert {kernel["cost"] for kernel in report["kernels"]} == {"measured"}
    assert max(kernel["bytes"] for kernel in report["kernels"]) < np.kron(*ARGS[:2]).nbytes / 100


def test_a_rule_matches_named_sizes():
    fast = zyxc.jit(layer, rules=[kronecker()], budget=0, sizes={"a": ("m", "n"), "x": ("k",)})
    for args in (ARGS, (normal(7, 3), ARGS[1], normal(150))):
        np.testing.assert_allclose(fast(*args), layer(*args), atol=1e-4)
    [program] = fast.programs
    assert uses(program.report) == {"Kronecker"}


def test_a_rule_matches_across_the_edge_of_a_loop():
    def iterate(a, b, x):
        matrix = np.kron(a, b)
        for _ in range(100):
            x = np.tanh(matrix @ x / 50) + 1
        return x

    assert uses(report_of(iterate, (normal(30, 30), normal(20, 20), normal(600)), kronecker())) == {
        "Kronecker"
    }


V, M = normal(5), normal(3, 4)
MATCHES = {
    "removes ops": (
        lambda x: np.log(np.exp(x)),
        lambda x: x,
        [M],
        lambda x: np.log(np.exp(x * 3)),
        [(50, 60)],
    ),
    "a diagonal": (
        lambda a, b: np.trace(a @ b),
        lambda a, b: (a * b.T).sum(),
        [M, M.T],
        lambda a, b: np.trace(a @ b) + 1,
        [(30, 20), (20, 30)],
    ),
    "a last element": (lambda a: np.sort(a)[-1], np.max, [V], lambda a: np.sort(a)[-1], [(300,)]),
    "a number, swapped": (
        lambda a, c: (a + c).mean(),
        lambda a, c: a.mean() + c,
        [V, np.float32(2)],
        lambda a: (3 + a).mean(),
        [(300,)],
    ),
    "an axis of one": (
        lambda a: a - a.max(1, keepdims=True),
        lambda a: -(a.max(1, keepdims=True) - a),
        [M],
        lambda a: a - a.max(1, keepdims=True),
        [(9, 1)],
    ),
    "reshapes around it": (
        lambda a, x: np.outer(a, a) @ x,
        lambda a, x: a * (a @ x),
        [V, V],
        lambda a, x: (np.outer(a, a) @ x.ravel()).reshape(3, 4),
        [(12,), (2, 6)],
    ),
    "complex numbers": (
        lambda a: np.abs(a) ** 2,
        lambda a: (a * a.conj()).real,
        [V * 1j],
        lambda a: np.abs(a + 1j) ** 2,
        [(300,)],
    ),
}


@pytest.mark.parametrize("name", MATCHES)
def test_a_rule_matches_however_its_sizes_are_spelled(name):
    left, right, example, function, shapes = MATCHES[name]
    rule = zyxc.Rule(name, left, right, example=example)
    assert report_of(function, [normal(*shape) for shape in shapes], rule)["rules"][name] >= 1


def test_a_rule_matches_what_another_has_made():
    first = zyxc.Rule("first", lambda a: -np.sort(-a)[0], lambda a: np.sort(a)[-1], example=[V])
    second = zyxc.Rule("second", lambda a: np.sort(a)[-1], np.max, example=[V])
    report = report_of(lambda a: -np.sort(-a)[0], [normal(3000)], first, second)
    assert [op for kernel in report["kernels"] for op in kernel["ops"] if op != "reshape"] == ["max"]


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda a, b: np.sort(a)[-2] + b[0], [normal(300), V]),
        (lambda a, b: np.sort(a)[-1] + b[0], [normal(300).astype(np.float64), V]),
        (lambda a, b: np.sort(a, axis=0)[-1] + b[0], [normal(30, 2), V]),
        (lambda a, b: a[np.argsort(b)][-1], [normal(300), normal(300)]),
    ],
)
def test_a_rule_does_not_match_other_attributes_dtypes_ranks_or_operands(function, args):
    rule = zyxc.Rule("last", lambda a: np.sort(a)[-1], np.max, example=[V])
    assert "last" not in report_of(function, args, rule)["rules"]


def test_a_branch_on_a_size_bounds_the_rule():
    rule = zyxc.Rule("short", np.sum, lambda a: a[:100].sum() if len(a) <= 100 else None, example=[V])
    assert ["short" in report_of(np.sum, [normal(n)], rule)["rules"] for n in (100, 101)] == [True, False]


def matches(rule, function, *shapes):
    """Whether it matches the graph as written, which needs no compile."""
    graph = zyxc.jit(function).trace(*(np.zeros(shape, np.float32) for shape in shapes))._named.graph
    contests = Contests([rule._rule], lambda *sides: False)
    contests.rewrite(canonicalize(graph).graph)
    return bool(contests.matches)


@pytest.mark.parametrize(
    ("holds", "inside", "outside"),
    [
        (lambda rows, columns: rows != 100, (99, 4), (100, 4)),
        (lambda rows, columns: rows < columns, (20, 21), (20, 20)),
        (lambda rows, columns: columns % 2 == 0, (7, 4), (7, 5)),
        (lambda rows, columns: rows**0.5 < 2, (3, 9), (4, 9)),
    ],
)
def test_a_rule_holds_only_on_its_example_s_side_of_any_branch(holds, inside, outside):
    rule = zyxc.Rule("side", np.sum, lambda a: a.T.sum() if holds(*a.shape) else a.max(), example=[M])
    assert (matches(rule, np.sum, inside), matches(rule, np.sum, outside)) == (True, False)


def test_a_rule_with_many_axes_is_bounded_by_a_long_slice():
    def chain(a, b, c):
        return a @ b @ c

    rule = zyxc.Rule("head", chain, lambda a, b, c: a[:, :1000] @ (b[:1000] @ c), example=[M, M.T, M])
    assert [matches(rule, chain, (2, n), (n, 3), (3, 2)) for n in (1000, 1001)] == [True, False]


def test_a_trace_with_named_sizes_refuses_the_other_side_of_a_branch():
    fast = zyxc.jit(lambda x: x + 1 if len(x) < 10 else x - 1, sizes={"x": ("n",)})
    program = zyxc.compile(fast.trace(V), budget=0)
    np.testing.assert_array_equal(program({"x": np.zeros(9, np.float32)})["output0"], np.ones(9))
    with pytest.raises(zyxc.Error, match="9"):
        program({"x": np.zeros(10, np.float32)})


@pytest.mark.parametrize(
    ("left", "right", "example", "function"),
    [
        (lambda a, c: (a * c).sum(), lambda a, c: a.sum() * c, [V, 2.0], lambda a: (a * 3).sum()),
        (lambda a: (a - a.mean()).sum(), lambda a: np.zeros((), "f"), [V], lambda a: (a - a.mean()).sum()),
        (lambda a: (a / a.sum()).sum(), lambda a: np.float32(1), [V], lambda a: (a / a.sum()).sum()),
    ],
)
def test_a_python_number_may_be_an_example_and_a_constant_the_right_side(left, right, example, function):
    assert matches(zyxc.Rule("number", left, right, example=example), function, (50,))


def test_several_results_of_a_kernel_are_described_by_a_list():
    def right(x, kind):
        return zyxc.custom_call(lambda y: (np.sort(y), y.max()), kind([x, x.max()]), x)[0]

    assert matches(zyxc.Rule("both", np.sort, lambda x: right(x, list), example=[V]), np.sort, (50,))
    with pytest.raises(zyxc.Error, match="as a list"):
        zyxc.Rule("both", np.sort, lambda x: right(x, tuple), example=[V])


def test_a_kernel_that_raises_where_its_rule_matches_is_not_used():
    def short_sort(x):
        return np.sort(x) if len(x) < 2000 else 1 / 0

    rule = zyxc.Rule("short", np.sort, lambda x: zyxc.custom_call(short_sort, x, x), example=[V])
    report = report_of(np.sort, [normal(3000)], rule)
    assert (report["rules"]["short"], uses(report)) == (1, set())


@pytest.mark.parametrize(
    ("left", "right", "example", "message"),
    [
        (lambda a: np.sqrt(a * a), lambda a: a, [V], r"false: on \(\[.*-.*the left side gives"),
        (lambda a, b: a @ b, lambda a, b: b @ a, [np.eye(3)] * 2, "false"),
        (lambda a: np.minimum(a, 6), lambda a: a, [V], "false"),
        (lambda a: np.log(a * a), lambda a: 2 * np.log(a), [abs(V)], "false.*nan"),
        (lambda a: a // 2 * 2, lambda a: a, [np.array([2, 4])], "false"),
        (np.sort, lambda a: zyxc.custom_call(np.flip, a, a), [np.ones(3)], "false"),
        (
            np.sort,
            lambda a: zyxc.custom_call(lambda x: np.sort(np.resize(x[:128], len(x))), a, a),
            [V],
            "false",
        ),
        (lambda a: a * 1e-6, lambda a: a * 2e-6, [V], "false"),
        (lambda a: np.minimum(a, 100), lambda a: a, [V], "false"),
        (lambda a: abs(a) % 256, abs, [np.array([2, 4])], "false"),
        (np.nansum, np.sum, [V], "false.*nan"),
        (lambda a: np.where(a > 0, a, -np.inf), lambda a: a, [V], "false.*-inf"),
        (np.sum, lambda a: a, [V], r"left side is float32\[\], but"),
        (lambda a: a, lambda a: a * 1, [V], "must compute something"),
        (lambda a, b: a - a, lambda a, b: b - b, [V, V], "must compute something"),
        (lambda a: a * V, lambda a: V * a, [V], "only its arguments"),
        (np.linalg.inv, np.linalg.pinv, [np.eye(3)], "left side cannot hold"),
        (lambda a: (a, a), lambda a: a, [V], "must return one array"),
        (np.exp, np.exp, V, "example must be a list"),
    ],
)
def test_a_false_or_malformed_rule_is_refused(left, right, example, message):
    with pytest.raises(zyxc.Error, match=f"rule 'mine'.*{message}"):
        zyxc.Rule("mine", left, right, example=example)


def test_bad_lists_of_rules_are_refused_at_once():
    other = zyxc.Rule("Kronecker", lambda a: a * 2, lambda a: a + a, example=[V])
    for options, message in [
        ({"rules": [kronecker(), other]}, "2 different rules"),
        ({"rules": [other], "numerics": "strict"}, "strict"),
        ({"rules": other}, "must be a list"),
        ({"rules": [np.exp]}, "must be zyxc.Rule"),
    ]:
        with pytest.raises(zyxc.Error, match=message):
            zyxc.jit(layer, **options)
    with pytest.raises(ValueError, match="zyxc's own"):
        kronecker("add-zero")


def test_a_rule_that_grows_for_ever_stops_and_costs_the_plan_nothing():
    rule = zyxc.Rule("grows", lambda a, b: a + b, lambda a, b: (a + 1) + (b - 1), example=[V, V])
    report = report_of(lambda a, b: a + b + a * b, [normal(3000), normal(3000)], rule)
    assert (report["saturation"]["stop"], report["saturation"]["held_back"]) == ("node limit", ["grows"])
    assert [kernel["ops"] for kernel in report["kernels"]] == [["add", "multiply", "add"]]


@pytest.mark.parametrize("pause", [0, 0.3])
def test_a_user_s_kernel_is_called_only_if_it_is_faster(pause):
    calls = []

    class Coupling:
        def __call__(self, x):
            calls.append(len(x))
            time.sleep(pause * (len(x) > 1000))
            return np.sin(x) * np.cos(x).sum() - np.cos(x) * np.sin(x).sum()

    def pairs(x):
        return np.sin(x[:, None] - x).sum(1)

    kernel = Coupling()
    rule = zyxc.Rule(f"coupling {pause}", pairs, lambda x: zyxc.custom_call(kernel, x, x), example=[V])
    fast, x = zyxc.jit(lambda x: pairs(x * 2) + 1, rules=[rule], budget=0.5), normal(5000)
    expected, _ = kernel(x * 2) + 1, fast(x)
    calls.clear()
    np.testing.assert_allclose(fast(x), expected, atol=0.01)
    assert (calls, uses(fast.programs[0].report)) == (([], set()) if pause else ([len(x)], {rule.name}))


def test_rules_are_part_of_the_hash_and_their_order_is_not():
    other = zyxc.Rule("double", lambda a: a * 2, lambda a: a + a, example=[V])
    lists = [], [kronecker()], [kronecker(), other], [other, kronecker()]
    hashes = [report_of(layer, ARGS, *rules)["hash"] for rules in lists]
    assert len(set(hashes)) == 3 and hashes[2] == hashes[3]


def test_a_rule_survives_files_and_pickling_with_its_hash(tmp_path):
    name = '") (panic "<b>\\'
    fast, inputs = (
        zyxc.jit(layer, rules=[rule := kronecker(name)], budget=0),
        dict(zip("abx", ARGS, strict=True)),
    )
    expected, report = fast(*ARGS), fast.programs[0].report
    rule.save(tmp_path / "rule.json")
    fast.trace(*ARGS).save(tmp_path / "both.json")
    fast.programs[0].save(tmp_path / "layer.zyxc")
    for program in (
        zyxc.compile(zyxc.jit(layer).trace(*ARGS), rules=[tmp_path / "rule.json"], budget=0),
        zyxc.compile(tmp_path / "both.json", budget=0),
        zyxc.load(tmp_path / "layer.zyxc"),
    ):
        assert (program.report["hash"], uses(program.report)) == (report["hash"], {name})
        np.testing.assert_array_equal(program(inputs)["output0"], expected)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(zyxc.jit(np.kron, rules=[rule], budget=0)))(M, M), np.kron(M, M)
    )


def test_the_command_line_takes_both_kinds_of_file_and_tries_what_they_hold(tmp_path):
    zyxc.jit(lambda x: np.log(np.exp(x)) + 1).trace(normal(300)).save(graph := tmp_path / "graph.json")
    rule = "zyxc.Rule('undo', lambda x: np.log(np.exp(x)), lambda x: x, example=[np.ones(3, 'f')])"
    (source := tmp_path / "rules.py").write_text(f"import numpy as np, zyxc\nRULES = [{rule}]\n")
    eval(rule).save(saved := tmp_path / "rule.json")
    for file in (source, saved):
        assert "undo" in command("explain", graph, "--rules", file, "--budget", 0).stdout
    saved.write_text(saved.read_text().replace('"log"', '"sqrt"'))
    source.write_text("x = 1")
    for file, message in [
        (saved, "rule 'undo': it is false"),
        (source, "holds no rule"),
        (graph, "unknown key"),
    ]:
        with pytest.raises(RefusedError, match=message):
            command("compile", graph, "--rules", file)
    assert json.loads(command("compile", graph, "--json", "--budget", 0).stdout).get("user_rules") is None


def test_pytorch_s_ops_match_a_rule_that_was_written_in_numpy(tmp_path):
    def function(a, b, x):
        return torch.tanh(torch.kron(a, b) @ x / 40)

    fast = torch.compile(
        function, backend="zyxc", options={"rules": [kronecker()], "budget": 0, "fallback": False}
    )
    with pytest.MonkeyPatch.context() as patch:
        reports, compile = [], zyxc.torch._settings.compile_named
        patch.setattr(
            "zyxc.torch._settings.compile_named", lambda *args: reports.append(compile(*args)) or reports[-1]
        )
        np.testing.assert_allclose(fast(*map(torch.tensor, ARGS)), layer(*ARGS), atol=1e-4)
    assert [uses(program.report) for program in reports] == [{"Kronecker"}]
