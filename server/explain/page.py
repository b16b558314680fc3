"""Writes an explanation as one HTML page, which has no script and fetches nothing."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.resources import files
from itertools import groupby

from zyxc.server.explain.drawing import draw_graph, omissions
from zyxc.server.explain.explanation import Explanation, KernelExplanation
from zyxc.server.explain.markup import Markup, tag
from zyxc.server.explain.plot import can_plot, plot_roofline
from zyxc.server.explain.text import COLUMNS, NUMERIC_COLUMNS, kernel_facts, kernel_row, plan_facts

MOST_KERNELS = 200
MOST_NODES = 12
COLOURS = 10
"""The dearest kernels get one each."""


def render_page(explanation: Explanation, title: str) -> str:
    called = [kernel for kernel in explanation.kernels if kernel.stage == "call"]
    colours = {kernel.name: f"c{rank}" for rank, kernel in enumerate(called[:COLOURS])}

    def colour(name: str) -> str:
        return colours.get(name, "plain")

    shown = explanation.kernels[:MOST_KERNELS]
    is_abridged = len(shown) < len(explanation.kernels)
    summary = [
        tag("h2", "Kernels"),
        _notes(
            [f"The {MOST_KERNELS} dearest of {len(explanation.kernels):,} are shown."] if is_abridged else []
        ),
        _table(shown, explanation, colour),
        tag("h2", "Roofline"),
        *_roofline(explanation, called[:MOST_KERNELS], colour),
        tag("h2", "Why each kernel"),
        *(_card(kernel, colour) for kernel in shown),
    ]
    metadata = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{page_policy()}">'
    )
    head = tag("head", metadata, tag("title", f"zyxc explain: {title}"), tag("style", _style()))
    main = tag(
        "main",
        tag("section", tag("h2", "Graph, by kernel"), _graph(explanation, colour)),
        tag("section", summary, id="kernels"),
    )
    body = tag("body", tag("h1", title), _facts(plan_facts(explanation)), main)
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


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
    kernels: Sequence[KernelExplanation], explanation: Explanation, colour: Callable[[str], str]
) -> Markup:
    def row(kind: str, cells: Sequence[str]) -> Markup:
        aligned = ("number" if column in NUMERIC_COLUMNS else "word" for column in COLUMNS)
        return tag("tr", (tag(kind, cell, class_=each) for cell, each in zip(cells, aligned, strict=True)))

    rows = (row("td", [_name(kernel, colour), *kernel_row(kernel, explanation)[1:]]) for kernel in kernels)
    return tag("table", row("th", COLUMNS), rows)


def _graph(explanation: Explanation, colour: Callable[[str], str]) -> list[Markup]:
    if not explanation.launches:
        return [_notes(["A call runs no kernel."])]
    legend = "A box is a launch, in running order. Dashed names are inputs, and arrows are stored results."
    return [_notes([legend, *omissions(explanation)]), draw_graph(explanation, colour)]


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


def _card(kernel: KernelExplanation, colour: Callable[[str], str]) -> Markup:
    heading = tag("h3", _name(kernel, colour), " at bind" * (kernel.stage == "prepare"))
    return tag(
        "article", heading, _facts(kernel_facts(kernel, MOST_NODES)), id=f"{kernel.stage}-{kernel.name}"
    )
