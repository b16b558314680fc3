"""Formats a report's quantities, and users' text, for people to read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Every command imports this file, and not all of them need NumPy.
    from zyxc.compiler.plan import SizeRange

PRODUCT_COLUMNS = ("Product", "Weights", "Activations", "Error", "Saved")


def printable(text: str) -> str:
    """Escapes control characters, which a terminal would act on."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def abridged(items: Sequence[str], most: int) -> list[str]:
    return [*items] if len(items) <= most else [*items[: most - 1], f"and {len(items) - most + 1:,} more"]


def format_amount(count: float) -> str:
    for prefix in ("", " k", " M", " G"):
        if count < 999.5:
            return f"{count:.3g}{prefix}"
        count /= 1000
    return f"{count:.3g} T"


def format_time(microseconds: float) -> str:
    if microseconds < 1e3:
        return f"{microseconds:.{1 if microseconds >= 1 else 2}f} us"
    return f"{microseconds / 1e3:.2f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:.2f} s"


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_sizes(sizes: Mapping[str, SizeRange]) -> str:
    """For the head of a report, whose figures all hold at the typical sizes."""
    return "; ".join(f"{name} from {r.min} to {r.max}, costed at {r.typical}" for name, r in sizes.items())


def format_error(precision: Mapping[str, Any]) -> str:
    """What a tolerance came to."""
    sizes = " and ".join(f"{name} {size}" for name, size in precision["sizes"].items())
    return (
        f"{precision['error']:.3g} within {precision['tolerance']:g}, on {precision['samples']} samples"
        f" ({precision['held_aside']} held aside), saving {format_time(precision['saved_microseconds'])}"
        f"{sizes and f' at {sizes}'}"
    )


def product_rows(products: Iterable[Mapping[str, Any]]) -> list[tuple[str, ...]]:
    """The cells under `PRODUCT_COLUMNS`, for the products under a tolerance. Those that save the most come first."""
    return [
        (
            op["weight"] or op["place"] or op["op"],
            op["weights"],
            op["activations"],
            f"{op['error']:.2g}",
            format_time(op["saved_microseconds"]),
        )
        for op in sorted(products, key=lambda op: -op["saved_microseconds"])
    ]


def format_transfers(transfers: Iterable[Mapping[str, Any]], stage: str) -> str:
    """Empty if the stage has none."""
    sizes = [transfer["bytes"] for transfer in transfers if transfer["stage"] == stage]
    return f"{format_bytes(sum(sizes))} in {format_count(len(sizes), 'transfer')}" if sizes else ""
