"""Writes to the terminal. Text from users' files passes through here, so nothing in it is obeyed."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from zyxc.server.explain.formatting import printable

QUIET_SECONDS = 2.0
"""Where standard error is no terminal, progress is written at most this often."""


def show(text: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show_table(columns: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=any(columns))
    for column in columns:
        table.add_column(column, justify="right" if column in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # Whatever reads a pipe wants each row on one line.
    console = Console(width=None if sys.stdout.isatty() else 1 << 16)
    for line in console.render_lines(table, pad=False):
        show("".join(segment.text for segment in line).rstrip())


@contextmanager
def progress_display() -> Iterator[Callable[[str], None]]:
    """Gives a function that shows on standard error what a compile is doing."""
    with ExitStack() as stack:
        yield _spinner(stack) if sys.stderr.isatty() else _lines()


def _spinner(stack: ExitStack) -> Callable[[str], None]:
    display = None

    def update(text: str) -> None:
        # A cache hit reports no progress, and so does not wait for rich to be imported.
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        nonlocal display
        if display is None:
            columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
            display = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=5)
            display.add_task("", total=None)
            stack.enter_context(display)
            display.console.show_cursor()  # Ctrl-C may end the process with no chance to bring it back.
        display.update(display.task_ids[0], description=printable(text))

    return update


def _lines() -> Callable[[str], None]:
    started = last_time = time.monotonic()
    last_text = ""

    def update(text: str) -> None:
        nonlocal last_time, last_text
        if text != last_text and time.monotonic() - last_time > QUIET_SECONDS:
            last_time, last_text = time.monotonic(), text
            tell(f"[{last_time - started:5.1f} s] {text}")

    return update
