"""Draws a call as SVG: a box for each launch, in running order, that holds the nodes which it computes.

One column cannot tangle, however deep the graph. A result that the next box reads goes straight down, and any
other runs in a lane at the left.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import NamedTuple
from unicodedata import east_asian_width

from zyxc.server.explain.explanation import Explanation, KernelExplanation, LaunchExplanation
from zyxc.server.explain.formatting import format_time, printable
from zyxc.server.explain.markup import Markup, tag
from zyxc.server.explain.text import abridged

MOST_LAUNCHES = 400
MOST_LANES = 16
MOST_CHIPS = 24
LONGEST_LABEL = 44

_WIDTH, _PADDING, _HEADER, _ROW, _GAP, _LANE = 500, 8, 26, 23, 20, 11
_CHARACTER = 6.7
"""The width of one in the chips' monospace font."""
_NAME = re.compile(r"""(?:node|input) (?P<quote>['"])(?P<name>.*?)(?P=quote)(?P<op> \(\w+\))?(?: at .*)?""")


class _Chip(NamedTuple):
    text: str
    role: str


def draw_graph(explanation: Explanation, colour: Callable[[str], str]) -> Markup:
    launches = explanation.launches[:MOST_LAUNCHES]
    kernels = {kernel.name: kernel for kernel in explanation.kernels if kernel.stage == "call"}
    lanes = _lanes(launches)
    left = (max(lanes.values(), default=-1) + 2) * _LANE
    longest = max(kernel.microseconds for kernel in kernels.values()) or 1
    boxes, spans, top = [], [], 2
    for launch in launches:
        kernel = kernels[launch.kernel]
        content, height = _box(launch, kernel, kernel.microseconds / longest)
        group = tag(
            "g", content, transform=f"translate({left} {top})", class_=f"launch {colour(kernel.name)}"
        )
        boxes.append(tag("a", group, href=f"#call-{kernel.name}"))
        spans.append((top, top + height))
        top += height + _GAP

    edges = []
    for reader, launch in enumerate(launches):
        for turn, writer in enumerate(sorted(launch.reads, reverse=True)):
            start, end = spans[writer][1], spans[reader][0]
            if writer == reader - 1:
                path = f"M{left + _WIDTH // 2} {start}V{end - 1}"
            elif writer in lanes:
                lane = left - (lanes[writer] + 1.5) * _LANE
                path = f"M{left} {start - 8}H{lane}V{end + 8 + 7 * (turn % 4)}H{left - 1}"
            else:
                continue
            edges.append(tag("path", d=path, class_=f"edge {colour(launches[writer].kernel)}"))
    head = tag("path", d="M0 0L6 3L0 6z", fill="context-stroke")
    arrow = tag("marker", head, id="arrow", refX=6, refY=3, markerWidth=6, markerHeight=6, orient="auto")
    width, height = left + _WIDTH + 2, top - _GAP + 2
    return tag("svg", arrow, edges, boxes, id="graph", viewBox=f"0 0 {width} {height}", width=width)


def omissions(explanation: Explanation) -> list[str]:
    """What the drawing leaves out."""
    launches = explanation.launches[:MOST_LAUNCHES]
    lanes = _lanes(launches)
    edges = sum(w != r - 1 and w not in lanes for r, launch in enumerate(launches) for w in launch.reads)
    notes = [f"{edges:,} long edges are left out."] if edges else []
    if len(explanation.launches) > len(launches):
        notes.append(f"Only the first {len(launches)} of {len(explanation.launches):,} launches are drawn.")
    return notes


def _lanes(launches: Sequence[LaunchExplanation]) -> Mapping[int, int]:
    """A lane for each launch that a later one than the next reads, while lanes last. Short ones lie inside."""
    last = {w: reader for reader, launch in enumerate(launches) for w in launch.reads if w != reader - 1}
    lanes: dict[int, int] = {}
    for writer in sorted(last, key=lambda w: last[w] - w):
        taken = {lane for other, lane in lanes.items() if other < last[writer] and writer < last[other]}
        if (lane := next(lane for lane in count() if lane not in taken)) < MOST_LANES:
            lanes[writer] = lane
    return lanes


def _box(launch: LaunchExplanation, kernel: KernelExplanation, share: float) -> tuple[list[Markup], int]:
    """The content of a launch's box, and its height. `share` is its time over the longest launch's."""
    chips = [
        *(_Chip(text, "input") for text in abridged(launch.inputs, MOST_CHIPS // 4)),
        *(
            _Chip(text, "node")
            for text in abridged(launch.nodes or list(dict.fromkeys(kernel.ops)), MOST_CHIPS)
        ),
        *(_Chip(f"→ {name}", "output") for name in abridged(launch.outputs, MOST_CHIPS // 4)),
    ]
    drawn, x, y = [], float(_PADDING), _HEADER
    for chip in chips:
        label = _label(chip.text)
        width = _CHARACTER * sum(1 + (east_asian_width(char) in "WF") for char in label)
        width = min(width, _WIDTH - 4 * _PADDING)
        if x + width + 2 * _PADDING > _WIDTH:
            x, y = _PADDING, y + _ROW
        frame = tag("rect", x=x, y=y, width=width + _PADDING, height=_ROW - 4, rx=4)
        text = tag(
            "text", label, x=x + _PADDING / 2, y=y + 13, textLength=width, lengthAdjust="spacingAndGlyphs"
        )
        drawn.append(tag("g", tag("title", chip.text), frame, text, class_=f"chip {chip.role}"))
        x += width + _PADDING + 4
    height = y + _ROW + 4
    return [
        tag("rect", width=_WIDTH, height=height, rx=6, class_="box"),
        tag("text", kernel.name, x=_PADDING, y=17, class_="name"),
        tag("rect", x=_WIDTH - _PADDING - 100 * share, y=9, width=100 * share, height=8, class_="bar"),
        tag("text", format_time(kernel.microseconds), x=_WIDTH - 116, y=17, text_anchor="end"),
        *drawn,
    ], height


def _label(place: str) -> str:
    """A node's name and op. The rest of its place is in the tooltip."""
    match = _NAME.fullmatch(place)
    label = printable(match["name"] + (match["op"] or "") if match else place)
    return label if len(label) <= LONGEST_LABEL else "…" + label[1 - LONGEST_LABEL :]
