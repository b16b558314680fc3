"""Records the ops of a trace, whose shapes and settings may hold named sizes.

If an op does not hold over the whole range of every name, the trace starts again in an environment where it does.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from zyxc._jit.fallback import fallback_here, unmonitored
from zyxc._jit.index_checks import checked_operands, may_fail
from zyxc._jit.recorder import Recorder
from zyxc._jit.tracers.number import Number, read_numbers, size_number
from zyxc._jit.tracers.tracer import replace_within
from zyxc._tensor.node import LazyNode
from zyxc._tensor.record import record, record_as_given
from zyxc._tensor.selection import with_length
from zyxc._tensor.signature import SIZE_ATTRIBUTES, can_type, symbols_in
from zyxc._tensor.tensor import wrap
from zyxc.compiler.ir.local_sizes import LocalSize, is_unbounded, locals_in, with_ranges
from zyxc.compiler.ir.sizes import Expr, Shape, Size, Symbol, symbols
from zyxc.compiler.ir.typecheck.extents import always_at_least

_WHOLE_AXIS = ("slice", None, None, None)


class SizedOps:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def show(self, size: Size) -> Any:
        return size_number(self._recorder, size)

    def record(self, op: str, operands: Sequence[Any], attrs: Mapping[str, Any]) -> LazyNode:
        node = self._record(op, operands, attrs)
        if any(map(is_unbounded, node.type.shape)) and any(map(locals_in, node.type.shape)):
            raise fallback_here(
                "it makes an array whose size depends on the steps of a loop that has no bound"
            )
        if checked_operands(node) and not self._recorder.frames:
            self._recorder.indexing.append(node)
        elif may_fail(node):
            self._recorder.keep(node)
        return node

    def _record(self, op: str, operands: Sequence[Any], attrs: Mapping[str, Any]) -> LazyNode:
        attrs = {
            name: replace_within(value, _as_size) if name in SIZE_ATTRIBUTES else read_numbers(value)
            for name, value in attrs.items()
        }
        if op == "squeeze" and attrs["axis"] is None:
            shape = operands[0].type.shape
            attrs["axis"] = [axis for axis, size in enumerate(shape) if self.show(size) == 1]
        if self._recorder.selected:
            operands = self._matched(op, operands, attrs)
        if not (env := self._recorder.env).values:
            return record_as_given(op, operands, attrs)
        is_local = any(isinstance(symbol, LocalSize) for symbol in symbols_in(attrs.get("key")))
        if (
            "key" in attrs
            and not is_local
            and (node := self._through_rows(op, operands, attrs["key"])) is not None
        ):
            return node
        try:
            return record_as_given(op, operands, attrs)
        except Exception:  # Code that needs a number may fail in any way on an expression.
            types = [x.type if isinstance(x, LazyNode) else x for x in operands]
            if not (used := with_ranges(symbols_in((types, attrs))) & env.values.keys()):
                raise
            with unmonitored():
                revised = env.revised_for(used, partial(can_type, op, types, attrs))
            raise self._recorder.start_again(revised) from None

    def _matched(self, op: str, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Sequence[Any]:
        """If the op needs a size that depends on data to equal another, each call checks that it does."""
        types = [x.type if isinstance(x, LazyNode) else x for x in operands]
        if self._recorder.selected.isdisjoint(with_ranges(symbols_in(types))) or can_type(
            op, types, attrs, {}
        ):
            return operands
        unequal: dict[Symbol, Size] = {
            x: 1009 + n for n, x in enumerate(symbols_in((types, attrs))) if isinstance(x, LocalSize)
        }
        if can_type(op, types, attrs, unequal):
            return operands
        if op in ("setitem", "additem"):
            wanted = self._record("getitem", [operands[0], *operands[2:]], attrs).type.shape
            return [operands[0], _with_lengths(operands[1], wanted), *operands[2:]]
        widest = max((x.type.shape for x in operands if isinstance(x, LazyNode)), key=len)
        return [_with_lengths(x, widest) for x in operands]

    def _through_rows(self, op: str, operands: Sequence[Any], key: Sequence[Any]) -> LazyNode | None:
        """Indexes by way of a gather, if two names together decide whether the key lies within the array.

        No ranges could keep `position + length` within a cache, unless they were needlessly narrow. So each
        call checks that, and the graph clamps its rows, which makes it sound whatever the sizes are.
        """
        x, *others = operands
        for position, axis in _axes_of(key, len(x.type.shape)):
            extent, entry = x.type.shape[axis], key[position]
            if (span := _span(entry)) is None or always_at_least(extent, span[1]):
                continue
            start, stop = span
            if len(symbols(extent - stop)) < 2 or not self._is_within(stop, extent):
                continue
            if _is_fixed_view((*key[:position], *key[position + 1 :])):
                return self._within_view(op, operands, key, position, axis)
            rows = record("arange", (), {"start": start, "stop": stop})
            rows = record("minimum", (rows, record("size", (), {"value": extent - 1})), {})
            inner = (*key[:position], _WHOLE_AXIS if isinstance(entry, tuple) else 0, *key[position + 1 :])
            part = record(op, (record("take", (x, rows), {"axis": axis}), *others), {"key": inner})
            return part if op == "getitem" else record("scatter", (x, rows, part), {"axis": axis})
        return None

    def _is_within(self, stop: Size, extent: Size) -> bool:
        """An exported graph has no such check, and keeps its wide ranges all the same."""
        if self._recorder.is_exported and not locals_in(extent - stop):
            return self._recorder.present(extent - stop) >= 0
        return bool(self.show(stop) <= self.show(extent))

    def _within_view(
        self, op: str, operands: Sequence[Any], key: Sequence[Any], position: int, axis: int
    ) -> LazyNode:
        """Applies the rest of the key first, so that the entry at `position` moves no rows but those it means."""
        x, *others = operands
        outer = {"key": (*key[:position], _WHOLE_AXIS, *key[position + 1 :])}
        axis += sum((entry is None) - isinstance(entry, int | Expr) for entry in key[:position])
        inner = {"key": (*[_WHOLE_AXIS] * axis, key[position])}
        part = self._record(op, (self._record("getitem", (x,), outer), *others), inner)
        return part if op == "getitem" else self._record("setitem", (x, part), outer)


def _with_lengths(x: Any, shape: Shape) -> Any:
    """Axes line up from the last, as they do in broadcasting."""
    pairs = zip(reversed(x.type.shape if isinstance(x, LazyNode) else ()), reversed(shape), strict=False)
    for axis, (own, wanted) in enumerate(pairs):
        if own not in (1, wanted) and wanted != 1 and (locals_in(own) or locals_in(wanted)):
            x = with_length(wrap(x), -1 - axis, wanted)._node
    return x


def _is_fixed_view(entries: Sequence[Any]) -> bool:
    """Whether they give another view than the whole array, and one that starts in a fixed place."""
    starts = (entry[1] if isinstance(entry, tuple) else entry for entry in entries)
    is_fixed = not any(start == "array" or isinstance(start, Expr) for start in starts)
    return is_fixed and not set(entries) <= {_WHOLE_AXIS, "..."}


def _axes_of(key: Sequence[Any], rank: int) -> list[tuple[int, int]]:
    """The position in the key and the axis of each entry that stands for one."""
    positions = [n for n, entry in enumerate(key) if entry is not None and entry != "..."]
    dots, skipped = key.index("...") if "..." in key else len(key), rank - len(positions)
    return [(n, axis + skipped * (n > dots)) for axis, n in enumerate(positions) if skipped >= 0]


def _span(entry: Any) -> tuple[Size, Size] | None:
    """The first position and the end of an entry that takes neighbours, counting from the front."""
    if isinstance(entry, str):
        return None
    _, start, stop, step = entry if isinstance(entry, tuple) else ("slice", entry, entry + 1, None)
    start = start or 0
    is_plain = step in (None, 1) and stop is not None
    return (start, stop) if is_plain and always_at_least(start, 0) and always_at_least(stop, start) else None


def _as_size(x: Any) -> Any:
    if type(x) is not Number:
        return x
    return x.as_size() if x.is_live else x.read()
