"""The explain page in a browser: what it shows, on a desk's screen and on a phone's, by day and by night."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from browser_harness import headless_chromium
from command_line import command
from compiling import SAMPLES, MadeUpProfiler, compile_document, graph_of, without_nvrtc

import zyxc
from zyxc._api.program import make_program
from zyxc._cli.explain_command import explain_program
from zyxc.compiler.ir.canonical import canonicalize
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.options import Options
from zyxc.compiler.pipeline import compile_graph
from zyxc.compiler.target import Target
from zyxc.runtime.host.targets import host_target
from zyxc.server.explain.drawing import MOST_LINES
from zyxc.server.explain.explanation import make_nameless_explanation
from zyxc.server.explain.page import render_page

HOSTILE = "<img src=x onerror=alert(1)></svg>&\"'{0}\x1b[31m\ud800"
DESK, PHONE = (1280, 720), (390, 844)

OVERFLOWING = """() => {
  document.querySelectorAll('details').forEach(details => details.open = true);
  return [...document.querySelectorAll('body *:not(svg *)')]
    .filter(x => x.getBoundingClientRect().right > innerWidth || x.clientWidth && x.scrollWidth > x.clientWidth + 1)
    .map(x => x.outerHTML.slice(0, 80));
}"""
LEAST_CONTRAST = """() => {
  const luminance = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(x => (x / 255) ** 2.2)
    .reduce((sum, x, n) => sum + x * [0.2126, 0.7152, 0.0722][n], 0.05);
  const paper = x => getComputedStyle(x).backgroundColor;
  const behind = x => paper(x).endsWith(' 0)') ? behind(x.parentElement) : paper(x);
  const texts = [...document.querySelectorAll('body *')].filter(x => [...x.childNodes].some(n => n.nodeType == 3));
  const ink = x => getComputedStyle(x)[x instanceof SVGElement ? 'fill' : 'color'];
  const ratios = texts.filter(x => x.tagName != 'title').map(x => luminance(ink(x)) / luminance(behind(x)));
  return [Math.min(...ratios.map(x => Math.max(x, 1 / x))), ratios.every(x => x > 1)];
}"""


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZYXC_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("ZYXC_SERVER", "embedded")
        yield


@pytest.fixture(scope="module")
def show(tmp_path_factory):
    """Opens a page's text, or that of a Program. No page may fetch anything, or break its own policy."""
    folder, requests, complaints = tmp_path_factory.mktemp("pages"), [], []
    with headless_chromium() as browser:
        page = browser.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))

        def show(source, size=DESK, scheme="light"):
            html = source if isinstance(source, str) else render_page(explain_program(source), "graph")
            (path := folder / f"{len(requests)}.html").write_text(html, "utf-8")
            page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
            page.emulate_media(color_scheme=scheme)
            page.goto(path.as_uri())
            assert requests[-1] == path.as_uri() and not complaints
            return page

        yield show


@pytest.fixture(scope="module")
def low_rank(home, tmp_path_factory):
    path = tmp_path_factory.mktemp("low_rank") / "page.html"
    command("explain", SAMPLES / "low_rank.json", "--budget", 1, "--html", path)
    return path.read_text("utf-8")


@pytest.fixture(scope="module")
def deep_model():
    """Thirty layers under long names, which share a mask."""
    name, nodes, weights = (
        "/model/decoder/layers.{}/feed_forward/{}".format,
        [("mask", "cumulative_sum", ["m"], {"axis": 0})],
        {},
    )
    for n in range(30):
        weights[weight := f"model.decoder.layers.{n}.feed_forward.projection.weight"] = (64, 64)
        nodes += [(name(n, "MatMul"), "matmul", [name(n - 1, "Tanh") if n else "x", weight])]
        nodes += [
            (name(n, "Add"), "add", [name(n, "MatMul"), "mask"]),
            (name(n, "Tanh"), "tanh", [name(n, "Add")]),
        ]
    return compile_document(graph_of(nodes, frozen=weights, x=(32, 64), m=(32, 64), **weights))


@pytest.fixture(scope="module")
def two_devices():
    graph = graph_of([("p", "matmul", ["x", "w"]), ("y", "tanh", ["p"])], x=(32, 64), w=(64, 64))
    graph["nodes"][0]["device"], graph["nodes"][1]["device"] = "cuda", "cpu"
    canonical = canonicalize((named := read_graph(graph)).graph)
    with without_nvrtc():
        plan = compile_graph(
            canonical.graph, host_target().beside(Target("cuda", "sm_90")), Options(budget=0)
        )
    return make_program(plan, named, canonical, plan.report)


def compiled(function, *args):
    fast = zyxc.jit(function, budget=0, fallback=False)
    fast(*args)
    return fast.programs[-1]


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_the_graph_as_written_stands_beside_the_graph_as_chosen(show, low_rank):
    page = show(low_rank)
    written, chosen = (page.locator(side).bounding_box() for side in ("#written", "#chosen"))
    assert written["y"] == chosen["y"] and written["x"] + written["width"] <= chosen["x"]
    assert texts(page, "#written code") == [
        "matmul_0 = a @ b",
        "multiply_1 = matmul_0 * 0.5",
        "add_2 = w + multiply_1",
        "y = x @ add_2",
    ]
    assert texts(page, "#written li:first-child span") == [
        "float32[2048, 2048]",
        "134 MFLOP",
        "16.25 MiB",
        "never computed",
    ]
    assert {"float32[16, 2048]", "134 MFLOP"} <= set(texts(page, "#chosen .launch:has-text('x @ w') span"))
    assert "float32[2048, 2048]" not in texts(page, "#chosen .type")


@pytest.mark.parametrize("size", [DESK, PHONE])
def test_the_first_screen_has_the_measured_gain_and_the_identities_behind_it(show, low_rank, size):
    page = show(low_rank, size)
    box = page.locator("#verdict").bounding_box()
    assert box["y"] + box["height"] <= size[1]
    assert re.fullmatch(r"([\d.]+x|About) as fast as written", page.inner_text("#gain h2"))
    assert page.inner_text("#gain p").startswith("measured") and page.locator("#times rect").count() == 3
    assert {"x @ (w + a @ b) = x @ w + x @ (a @ b)", "a @ (b @ c) = (a @ b) @ c"} <= set(
        texts(page, "#why > ul code")
    )


def test_no_kernel_is_labelled_with_a_node_that_is_never_computed(show, low_rank):
    page = show(low_rank)
    assert page.locator("#written .eliminated").count() == 3
    assert not re.search(
        "matmul_0|multiply_1|add_2", page.text_content("#chosen") + page.text_content("#kernels")
    )
    page.locator("#chosen .launch", has_text="y =").click()
    assert "node 'y' (matmul)" in page.inner_text("article:target")


def test_a_plan_with_timings_has_a_dot_for_each_timed_kernel_under_its_roofline(show, low_rank):
    page = show(low_rank)
    assert page.locator(".roof").count() == 2
    assert page.locator("#roofline circle").count() == page.get_by_role("cell", name="measured").count() > 0


def test_a_gain_that_was_not_timed_is_called_estimated(show, deep_model):
    page = show(deep_model)
    assert page.inner_text("#gain h2").startswith("An estimated") and "measured" not in page.inner_text(
        "#verdict"
    )
    assert all(time.endswith("estimated") for time in texts(page, "#chosen .time"))


def test_thirty_layers_are_shown_once_with_their_count(show, deep_model):
    page = show(deep_model)
    for side in ("#written", "#chosen"):
        [heading] = texts(page, f"{side} .repeat > details > summary")
        assert heading.startswith("30 times")
        assert page.locator(f"{side} code").count() <= 4


def test_the_servers_page_has_both_graphs_and_none_of_the_users_names(show, deep_model):
    page = show(render_page(make_nameless_explanation(deep_model._plan), "Plan"))
    assert page.locator(".repeat").count() == 2 and "input0" in page.inner_text("#chosen")
    assert "decoder" not in page.content() + json.dumps(deep_model._plan.report)


def test_each_op_shows_its_precision(show):
    weight = zyxc.quantize(np.ones((64, 64), np.float32), "int4")
    page = show(
        compiled(
            lambda x, h: (x @ weight.T, h @ h), np.ones((2, 64), np.float32), np.ones((8, 8), np.float16)
        )
    )
    assert texts(page, "#written .precision") == ["in float32 x int4"]
    assert any(text.endswith(" x int4") for text in texts(page, "#chosen .precision"))
    assert "float16[8, 8]" in texts(page, "#chosen .type") and "int4" in page.inner_text("#why dl")


def test_loops_are_shown_as_loops_and_library_calls_as_calls(show):
    def iterate(a, x):
        for _ in range(100):
            x = np.tanh(a @ x)
        return np.linalg.inv(a) @ x

    page = show(compiled(iterate, np.eye(48), np.ones((48, 48))))
    for side in ("#written", "#chosen"):
        assert page.inner_text(f"{side} .loop summary").startswith("loop of 100 steps")
        assert "tanh(" in page.inner_text(f"{side} .loop ol")
    assert "inv(a)" in page.inner_text("#written .call")
    assert texts(page, "#chosen .call .note") == ["LAPACK", "LAPACK"]
    assert texts(page, "#why > ul code") == ["inv(a) @ b = solve(a, b)"]
    assert "100" in texts(page, "#kernels td[data-column=Runs]")


def test_a_faster_runner_up_is_shown_with_the_reason_why_it_lost(show):
    graph = graph_of([("y", "sum", ["x"], {"axis": -1})], x=(1024, 512))
    [first] = compile_document(graph).report["kernels"]
    profiler = MadeUpProfiler(lambda trial: 200 if trial.code.name == first["name"] else 199)
    card = show(compile_document(graph, profiler=profiler)).inner_text("article")
    assert re.search(
        r"199.0 us against 200.0 us, measured: .*It lost because its lead is within the noise", card
    )


def test_a_plan_for_two_devices_shows_where_each_kernel_runs_and_what_is_transferred(show, two_devices):
    page = show(two_devices)
    assert texts(page, "#chosen code") == [
        *["transfer to cuda"] * 2,
        "p = x @ w",
        "transfer to cpu",
        "y = tanh(p)",
    ]
    assert texts(page, "#chosen .device") == ["cuda", "cpu"]
    assert "cuda, as it is pinned there" in page.inner_text("#kernels")


def test_a_users_rule_is_marked_as_their_own_and_their_text_stays_text(show):
    nodes = [("ab", "matmul", ["a", "b"]), (HOSTILE, "matmul", ["ab", "c"])]
    program = compile_document(graph_of(nodes, a=(256, 256), b=(256, 256), c=(256, 2)))
    program.report["explanation"]["rewrites"][HOSTILE] = 1
    program.report["user_rules"] = {
        HOSTILE: "<b>f</b>(x), if so = x",
        "matmul-associate": "mine",
        "unused": "x = x",
    }
    page = show(program)
    assert set(texts(page, ".rule.user code")) == {"<b>f</b>(x), if so = x", "mine"}
    assert all("your own rule" in text for text in texts(page, ".rule.user small"))
    assert "<img src=x onerror=alert(1)></svg>&" in page.inner_text("#why")
    assert page.locator("#chosen var[title^='<img']").count() > 0 == page.locator("img, script, b").count()


@pytest.mark.parametrize(
    ("size", "scheme"), [(DESK, "light"), (DESK, "dark"), (PHONE, "light"), (PHONE, "dark")]
)
def test_nothing_is_cut_off_and_all_text_is_legible(show, low_rank, deep_model, two_devices, size, scheme):
    for source in (low_rank, deep_model, two_devices):
        page = show(source, size, scheme)
        assert page.evaluate(OVERFLOWING) == []
        contrast, is_light_on_dark = page.evaluate(LEAST_CONTRAST)
        assert contrast >= 4.5 and is_light_on_dark == (scheme == "dark")


def test_the_page_of_a_huge_plan_that_never_repeats_is_bounded(show, deep_model):
    explanation = explain_program(deep_model)
    line = explanation.written[0]
    explanation.written = [replace(line, results=[f"n{n}"], args=[f"n{n // 2}"]) for n in range(20_000)]
    html = render_page(explanation, "huge")
    assert len(html) < 1 << 20
    page = show(html)
    assert page.locator("#written .line").count() == MOST_LINES
    assert f"and {20_000 - MOST_LINES:,} more lines" in page.inner_text("#written")
