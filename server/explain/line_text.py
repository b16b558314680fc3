"""Puts a line of a listing into words, the same for the terminal and for the page."""

import re
from collections.abc import Iterator, Sequence
from string import Formatter
from typing import NamedTuple

from zyxc.server.explain.explanation import KernelExplanation
from zyxc.server.explain.formatting import abridged, format_amount, format_bytes, format_count, format_time
from zyxc.server.explain.listing import Line, LineKind, totals

LONGEST_NAME = 24
LONGEST_FORMULA = 110
"""Without its operands' names. A longer one gives way to a list of its ops."""
MOST_NAMES = 6


class Phrase(NamedTuple):
    text: str
    name: str = ""
    """In full, if the text stands for an array."""


def statement_parts(line: Line, *, is_whole: bool = False) -> Iterator[Phrase]:
    if line.results:
        yield from (*_listed(line.results), Phrase(" = "))
    if not is_whole and len(line.formula) > LONGEST_FORMULA:
        yield from (Phrase(f"[{', '.join(dict.fromkeys(line.ops))}]("), *_listed(line.args), Phrase(")"))
        return
    for literal, field, _, _ in Formatter().parse(line.formula):
        yield Phrase(literal)
        if field:
            yield Phrase(_short(name := line.args[int(field)]), name)


def statement(line: Line) -> str:
    return "".join(part.text for part in statement_parts(line))


def figures(line: Line, kernel: KernelExplanation | None, *, with_device: bool) -> dict[str, str]:
    """Those that the line has. Its precision is left out where its type says the same."""
    is_plain = all(type.startswith(f"{line.precision}[") for type in line.types)
    facts = {
        "type": ", ".join(dict.fromkeys(line.types)),
        "precision": "" if is_plain else f"in {line.precision}",
        "flops": format_flops(line.flops) * bool(line.flops),
        "bytes": format_bytes(line.bytes) * bool(line.bytes),
        "time": kernel_time(kernel) if kernel else "",
        "device": kernel.device if kernel and with_device else "",
        "source": _source_line(line.place),
        "note": "never computed" if line.is_eliminated else line.note,
    }
    return {key: text for key, text in facts.items() if text}


def heading(line: Line) -> str:
    """For a line that has a body."""
    steps, flops, moved = totals(line.body)
    work = f"{format_flops(flops)} and {format_bytes(moved)}"
    match line.kind:
        case LineKind.REPEAT:
            return f"{line.count:,} times this block, each with {work}"
        case LineKind.LOOP:
            trips = (
                "until the data ends it" if line.count is None else f"of {format_count(line.count, 'step')}"
            )
            state = f", carrying {_names(line.results)} from {_names(line.args)}" * bool(line.args)
            return f"loop {trips}{f' {line.note}' * bool(line.note)}{state}"
        case LineKind.THEN | LineKind.OTHERWISE:
            return f"if {'not ' * (line.kind is LineKind.OTHERWISE)}{_names(line.args)}"
        case LineKind.GUARD:
            return f"the accuracy guard: {format_count(steps, 'kernel')}, {work}"
    return f"precomputed at bind: {format_count(steps, 'step')}, {work}"


def format_flops(flops: int) -> str:
    number, _, prefix = format_amount(flops).partition(" ")
    return f"{number} {prefix}FLOP"


def kernel_time(kernel: KernelExplanation) -> str:
    return format_time(kernel.microseconds) + " estimated" * (kernel.cost != "measured")


def _source_line(place: str) -> str:
    """Without its folders."""
    found = re.search(r"[^/\s]+:\d+$", place)
    return found[0] if found else ""


def _listed(names: Sequence[str]) -> Iterator[Phrase]:
    for position, name in enumerate(abridged(list(dict.fromkeys(names)), MOST_NAMES)):
        yield Phrase(", " * bool(position))
        yield Phrase(_short(name), name) if name in names else Phrase(name)


def _names(names: Sequence[str]) -> str:
    return "".join(part.text for part in _listed(names))


def _short(name: str) -> str:
    """A path keeps the last parts that fit. One from the root, as ONNX has them, gets dots, so as not to divide."""
    if name.startswith("/"):
        name = name.strip("/").replace("/", ".") or name
    if len(name) <= LONGEST_NAME:
        return name
    tail = name[-LONGEST_NAME:]
    return f"…{tail.partition('.')[2] if tail.count('.') > 1 else tail}"
