"""Writes results as Markdown tables."""

from collections.abc import Mapping, Sequence

from bench.result import Result

LEGEND = "Median milliseconds a call. In brackets, that time over zyxc's: above 1, zyxc is faster."


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table that also lines up as plain text, with all columns but the first to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = [
        [first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]
        for first, *others in (header, rule, *rows)
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.09995 else f"{seconds * 1e3:#.3g}"


def standings(races: Mapping[str, Mapping[str, Result]], runners: Sequence[str]) -> str:
    rows = [
        [name, *(_cell(results, runner) for runner in runners), _against_best(results)]
        for name, results in races.items()
    ]
    return markdown(["workload", *runners, "best peer / zyxc"], rows)


def _times(results: Mapping[str, Result]) -> dict[str, float]:
    return {runner: result.seconds for runner, result in results.items() if result.seconds}


def _cell(results: Mapping[str, Result], runner: str) -> str:
    if runner not in results:
        return "-"
    times = _times(results)
    if runner not in times:
        return results[runner].failure or "right"
    text = milliseconds(times[runner])
    if runner == "zyxc" or "zyxc" not in times:
        return text
    return f"{text} ({times[runner] / times['zyxc']:.2f}x)"


def _against_best(results: Mapping[str, Result]) -> str:
    peers = _times(results)
    ours = peers.pop("zyxc", None)
    if not (ours and peers):
        return "-"
    best = min(peers, key=peers.__getitem__)
    return f"{peers[best] / ours:.2f}x ({best})"
