"""Puts a line of a listing into words, the same for the terminal and for the page."""

from collections.abc import Sequence

from zyxc.server.explain.explanation import KernelExplanation
from zyxc.server.explain.formatting import abridged, format_amount, format_bytes, format_count, format_time
from zyxc.server.explain.listing import Line, LineKind, totals

LONGEST_NAME = 26
LONGEST_FORMULA = 110
"""Without its operands' names. A longer one gives way to a list of its ops."""
MOST_NAMES = 6


def statement(line: Line, *, is_whole: bool = False) -> str:
    if is_whole or len(line.formula) <= LONGEST_FORMULA:
        value = line.formula.format(*map(_short, line.args))
    else:
        value = f"[{', '.join(dict.fromkeys(line.ops))}]({_names(line.args)})"
    return f"{_names(line.results)} = {value}" if line.results else value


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
    return f"once at bind: {format_count(steps, 'step')}, {work}"


def format_flops(flops: int) -> str:
    number, _, prefix = format_amount(flops).partition(" ")
    return f"{number} {prefix}FLOP"


def kernel_time(kernel: KernelExplanation) -> str:
    return format_time(kernel.microseconds) + " estimated" * (kernel.cost != "measured")


def _names(names: Sequence[str]) -> str:
    return ", ".join(abridged([_short(name) for name in dict.fromkeys(names)], MOST_NAMES))


def _short(name: str) -> str:
    """A path keeps its end, from a separator on if it has one there."""
    if len(name) <= LONGEST_NAME:
        return name
    tail = name[1 - LONGEST_NAME :]
    return "…" + tail[next((n for n, char in enumerate(tail[: len(tail) // 2]) if char in "/."), 0) :]
