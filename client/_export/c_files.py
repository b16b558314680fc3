"""Writes an export's header and example. A user's names enter them only as escaped strings and plain identifiers."""

import re
from collections.abc import Container, Iterable
from pathlib import Path
from string import Template

from zyxc._api.reserved_names import FoundAxis
from zyxc._export.interface import CallInterface, PassedArray
from zyxc._export.status import MESSAGES
from zyxc.compiler.ir.sizes import fixed, typical
from zyxc.compiler.target import Target
from zyxc.runtime.host.targets import MAX_THREADS


def c_header(name: str, target: Target, interface: CallInterface) -> str:
    prefix = name.upper()
    size_names = _identifiers(f"{prefix}_SIZE_", (size.name for size in interface.sizes))
    input_names = _identifiers(f"{prefix}_INPUT_", (x.name for x in interface.inputs))
    output_names = _identifiers(f"{prefix}_OUTPUT_", (x.name for x in interface.outputs))
    sizes = [f"{{{_string(x.name)}, {x.low}, {fixed(x.high)}, {typical(x.expr)}}}" for x in interface.sizes]
    arrays = [
        *(_array_info(x, ()) for x in interface.inputs),
        *(_array_info(x, interface.found) for x in interface.outputs),
    ]
    return _fill(
        "model.h.in",
        name,
        target=f"{target.architecture} ({target.model})",
        statuses=_lines(f"{prefix}_{status.name} = {status.value}" for status in MESSAGES),
        size_names=_lines([*size_names, f"{prefix}_SIZES"]),
        array_names=_lines([*input_names, *output_names, f"{prefix}_ARRAYS"]),
        inputs=len(interface.inputs),
        max_rank=interface.max_rank,
        max_threads=MAX_THREADS,
        sizes=_lines([*sizes, "{NULL, 0, 0, 0}"]),
        arrays=_lines([*arrays, "{NULL, NULL, NULL}"]),
        messages="\n".join(
            f"    case {prefix}_{x.name}: return {_string(text)};" for x, text in MESSAGES.items()
        ),
    )


def c_example(name: str) -> str:
    return _fill("example.c.in", name)


def _array_info(array: PassedArray, found: Container[FoundAxis]) -> str:
    axes = ("?" if FoundAxis(array.name, n) in found else str(x) for n, x in enumerate(array.type.shape))
    texts = array.name, array.type.dtype, f"[{', '.join(axes)}]"
    return f"{{{', '.join(map(_string, texts))}}}"


def _fill(template: str, name: str, **parts: object) -> str:
    text = Path(__file__).with_name(template).read_text(encoding="utf-8")
    return Template(text).substitute(parts, name=name, NAME=name.upper())


def _lines(items: Iterable[str]) -> str:
    return ",\n".join(f"    {item}" for item in items)


def _identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    """A name that C can spell stays as it is. Any other gets underscores, and more of them until it is unique."""
    names = list(names)
    taken, identifiers = set(names), []
    for name in names:
        plain = re.sub("[^A-Za-z0-9_]", "_", name)
        while (plain != name and plain in taken) or prefix + plain in identifiers:
            plain += "_"
        identifiers.append(prefix + plain)
    return identifiers


def _string(text: str) -> str:
    """Octal escapes end after three digits. A question mark gets one too, since it could begin a trigraph."""
    data = text.encode(errors="surrogatepass")
    return '"' + "".join(chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in data) + '"'
