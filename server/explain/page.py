"""Writes an explanation as one HTML page, which has no script and fetches nothing."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import groupby

from zyxc.server.explain import verdict
from zyxc.server.explain.drawing import Drawing, formula_markup
from zyxc.server.explain.explanation import Explanation, KernelExplanation, RuleUse
from zyxc.server.explain.formatting import PRODUCT_COLUMNS, format_count, product_rows
from zyxc.server.explain.listing import Line, walk
from zyxc.server.explain.markup import Markup, tag
from zyxc.server.explain.plot import can_plot, plot_roofline
from zyxc.server.explain.text import COLUMNS, NUMERIC_COLUMNS, kernel_facts, kernel_row, plan_facts

MOST_KERNELS = 200
MOST_NODES = 6
MOST_RULES = 3
"""The first screen has room for so many. The others are a click away."""
COLOURS = 10
"""The dearest kernels get one each."""


def render_page(explanation: Explanation, title: str) -> str:
    called = [kernel for kernel in explanation.kernels if kernel.stage == "call"]
    colours = {kernel.name: f"c{rank}" for rank, kernel in enumerate(called[:COLOURS])}

    def colour(name: str) -> str:
        return colours.get(name, "plain")

    shown = explanation.kernels[:MOST_KERNELS]
    lines = {line.kernel: line for line in reversed(list(walk(explanation.chosen)))}
    abridged = [f"The {MOST_KERNELS} dearest of {len(explanation.kernels):,} are shown."]
    links = {"written": "Written", "chosen": "Chosen", "kernels": "Kernels", "plan": "Plan"}
    parts = [
        tag(
            "header",
            tag("h1", title),
            tag("p", explanation.target),
            tag("nav", (tag("a", text, href=f"#{id}") for id, text in links.items())),
        ),
        tag("section", _gain(explanation), _why(explanation), id="verdict", class_="pair"),
        tag("section", _graphs(explanation, shown, colour), id="graphs", class_="pair"),
        *_products(explanation),
        tag(
            "section",
            tag("h2", "Kernels"),
            _notes(abridged * (len(shown) < len(explanation.kernels))),
            _kernel_table(shown, explanation, lines, colour),
            tag("h2", "Roofline"),
            _roofline(explanation, called[:MOST_KERNELS], colour),
            tag("h2", "Why each kernel"),
            (_card(kernel, lines.get(kernel.name), colour) for kernel in shown),
            id="kernels",
        ),
        tag("h2", "Plan", id="plan"),
        _facts(plan_facts(explanation)),
    ]
    metadata = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{page_policy()}">'
    )
    head = tag("head", metadata, tag("title", f"zyxc explain: {title}"), tag("style", _style()))
    return f"<!doctype html>\n{tag('html', head, tag('body', parts), lang='en')}\n"


def page_policy() -> str:
    """The page's Content-Security-Policy."""
    return f"default-src 'none'; style-src {style_source()}"


def style_source() -> str:
    """What allows the page's one style sheet, and no other, in such a policy."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(_style().encode()).digest()).decode()}'"


@cache
def _style() -> Markup:
    return Markup(files("zyxc.server.explain").joinpath("page.css").read_text("utf-8"))


def _notes(sentences: Sequence[str]) -> Markup:
    return tag("p", " ".join(sentences)) if sentences else Markup()


def _facts(facts: Iterable[tuple[str, str]]) -> Markup:
    groups = groupby(facts, key=lambda fact: fact[0])
    return tag(
        "dl", *([tag("dt", label), *(tag("dd", text) for _, text in lines)] for label, lines in groups)
    )


def _name(kernel: KernelExplanation, colour: Callable[[str], str]) -> Markup:
    return tag("a", kernel.name, href=f"#{kernel.stage}-{kernel.name}", class_=f"key {colour(kernel.name)}")


def _table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str], prose: str = ""
) -> Markup:
    """Only the column of `prose` wraps."""
    styles = ["number" if column in numeric else "prose" if column == prose else "word" for column in columns]

    def row(kind: str, cells: Sequence[str]) -> Markup:
        each = zip(cells, styles, columns, strict=True)
        return tag("tr", (tag(kind, cell, class_=style, data_column=column) for cell, style, column in each))

    return tag("table", tag("thead", row("th", columns)), tag("tbody", (row("td", cells) for cells in rows)))


def _gain(explanation: Explanation) -> Markup:
    (claim, basis), bars = verdict.headline(explanation), verdict.timed_plans(explanation)
    longest = max((bar.value for bar in bars), default=0)
    times = (
        (
            tag("span", label),
            tag("svg", tag("rect", width=f"{value / longest:.1%}", height="100%", rx=2)),
            tag("span", text, class_="number"),
        )
        for label, value, text in bars
    )
    columns = ("In a call", "As written", "As chosen", "")
    gain = explanation.gain
    return tag(
        "div",
        tag("h2", claim),
        tag("p", basis),
        tag("div", *times, id="times"),
        _table(columns, verdict.changes(explanation), columns[1:]),
        _notes(list(filter(None, [verdict.caveat(explanation)]))),
        id="gain",
        class_="faster" if gain and gain.speedup > 1.05 and not gain.is_within_noise else "level",
    )


def _why(explanation: Explanation) -> Markup:
    first = verdict.leading_rules(explanation)[:MOST_RULES]
    rest = [rule for rule in explanation.rules if rule not in first]
    summary = tag("summary", format_count(len(rest), "more rule" if first else "rule"))
    return tag(
        "div",
        tag("h2", "Why"),
        tag("p", verdict.main_cause(explanation), id="cause"),
        tag("ul", map(_rule, first)),
        [tag("details", summary, tag("ul", map(_rule, rest)))] * bool(rest),
        _facts(verdict.other_causes(explanation)),
        id="why",
    )


def _rule(rule: RuleUse) -> Markup:
    identity, condition = verdict.split_identity(rule)
    about = tag(
        "small",
        " · ".join(
            filter(None, (rule.name, condition, verdict.rule_kind(rule), format_count(rule.count, "use")))
        ),
    )
    return tag("li", tag("code", identity), about, class_=f"rule {rule.kind}")


def _graphs(
    explanation: Explanation, shown: Sequence[KernelExplanation], colour: Callable[[str], str]
) -> list[Markup]:
    kernels = {kernel.name: kernel for kernel in reversed(shown)}

    def column(side: str, lines: Sequence[Line], if_empty: str) -> Markup:
        drawing = Drawing(kernels, colour, has_devices=explanation.link is not None)
        return tag(
            "div", tag("h2", f"As {side}"), drawing.rows(lines) if lines else tag("p", if_empty), id=side
        )

    return [
        column("written", explanation.written, "The graph has no op."),
        column("chosen", explanation.chosen, "A call runs no kernel."),
    ]


def _products(explanation: Explanation) -> list[Markup]:
    if not (products := explanation.precision and explanation.precision["ops"]):
        return []
    table = _table(
        PRODUCT_COLUMNS, product_rows(products)[:MOST_KERNELS], PRODUCT_COLUMNS[3:], prose="Product"
    )
    return [tag("section", tag("h2", "Precision"), table, id="precision")]


def _kernel_table(
    kernels: Sequence[KernelExplanation],
    explanation: Explanation,
    lines: Mapping[str | None, Line],
    colour: Callable[[str], str],
) -> Markup:
    def row(kernel: KernelExplanation) -> list[str]:
        ops = lines[kernel.name].ops if kernel.name in lines else ()
        computes = "the accuracy guard" if kernel.is_guard else ", ".join(dict.fromkeys(ops or kernel.ops))
        return [_name(kernel, colour), computes, *kernel_row(kernel, explanation)[1:]]

    return _table(
        (COLUMNS[0], "Computes", *COLUMNS[1:]), map(row, kernels), NUMERIC_COLUMNS, prose="Computes"
    )


def _roofline(
    explanation: Explanation, kernels: Sequence[KernelExplanation], colour: Callable[[str], str]
) -> list[Markup]:
    if explanation.roofline is None:
        return [_notes(["Nothing was measured, so there is no roofline to plot."])]
    plotted = [kernel for kernel in kernels if kernel.bound and can_plot(kernel)]
    notes = ["A dot's area is its kernel's share of the time."]
    if len(plotted) < len(kernels):
        notes.append(
            "Kernels that were not timed on its device, or that do no arithmetic on floats, have none."
        )
    return [_notes(notes), plot_roofline(explanation.roofline, plotted, colour)]


def _card(kernel: KernelExplanation, line: Line | None, colour: Callable[[str], str]) -> Markup:
    heading = tag("h3", _name(kernel, colour), " at bind" * (kernel.stage == "prepare"))
    formula = [("Formula", formula_markup(line, is_whole=True))] if line else []
    facts = _facts([*formula, *kernel_facts(kernel, MOST_NODES)])
    return tag("article", heading, facts, id=f"{kernel.stage}-{kernel.name}")
