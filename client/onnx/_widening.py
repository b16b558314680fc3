"""Translates a model for ranges that hold a call, so that one beyond the usual ranges needs no plan for its shapes."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from zyxc._shapes.ranges import HEADROOM
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.sizes import Size, fixed, substitute, symbols, typical
from zyxc.onnx._dimensions import SameAs, SizeChoices, WideRange, dimensions, shape_env_of
from zyxc.onnx._model_file import Model
from zyxc.onnx._translate import ModelTranslation, required_inputs, translate

WIDE = 1 << 24
"""Where a widened range ends, if the arrays of the model then stay within a graph's limits."""
MOST_SIDES = 8
"""How often a model is translated to find the ranges that hold a call, before the call gets a plan of its own."""


class Widening:
    def __init__(self, model: Model, sizes: SizeChoices) -> None:
        self._model, self._sizes = model, sizes
        self._required = {x.name: x for x in required_inputs(model.proto.graph)}
        env = shape_env_of(list(self._required.values()), sizes)
        self._ranges = {name: _range_of(size) for name, size in env.sizes.items()}
        self._largest = dict.fromkeys(self._ranges, 0)

    def translate(
        self, arrays: Mapping[str, Array], spare_room: int | None, serves: Callable[[ModelTranslation], bool]
    ) -> ModelTranslation | None:
        """A translation over named sizes that `serves` the call, if the model has one."""
        values, most = self._bounds(arrays)
        self._largest = {name: max(size, most.get(name, 0)) for name, size in self._largest.items()}
        widest, wide = self._widened(values, WIDE), self._widened(values, 0)
        apart, alike = (widest, wide), (_as_in_call(widest, values), _as_in_call(wide, values))
        tried: list[Mapping[str, WideRange | SameAs]] = []
        for choices in (*apart, *alike):
            if choices not in tried:
                tried.append(choices)
                # What is wrong with the model itself, translating for fixed sizes finds again.
                with suppress(BadInputError):
                    if found := self._translate_around(arrays, values, choices, spare_room, serves):
                        return found
        return None

    def _widened(self, values: Mapping[str, int], end: int) -> dict[str, WideRange]:
        """Ranges that hold this call and the largest sizes of earlier ones. One that grows reaches at least `end`."""
        ranges = {}
        for name, (low, usual, high) in self._ranges.items():
            if (largest := self._largest[name]) > high:
                high = max(end, HEADROOM << largest.bit_length())
            if (value := values.get(name, low)) < low:
                low = min(value, 1)
            ranges[name] = WideRange(low, usual, high)
        return ranges

    def _translate_around(
        self,
        arrays: Mapping[str, Array],
        values: Mapping[str, int],
        ranges: Mapping[str, WideRange | SameAs],
        spare_room: int | None,
        serves: Callable[[ModelTranslation], bool],
    ) -> ModelTranslation | None:
        """A translation may narrow a range to one side of a branch. Then it tries what that left out."""
        for _ in range(MOST_SIDES if ranges else 0):
            translation = translate(self._model, {**self._sizes, **ranges}, arrays, spare_room)
            if serves(translation):
                return translation
            kept = self._kept_sizes(translation)
            rest = {
                name: _beside(x, kept[name], values[name])
                for name, x in ranges.items()
                if name in kept and isinstance(x, WideRange)
            }
            if rest.items() <= ranges.items():
                break
            ranges = {**ranges, **rest}
        return None

    def _kept_sizes(self, translation: ModelTranslation) -> dict[str, Size]:
        """What has become of each name that is an axis by itself."""
        named = translation.graph._named
        shapes = {name: x.type.shape for name, x in zip(named.input_names, named.graph.inputs, strict=True)}
        return {
            addends[0]: size
            for name, value in self._required.items()
            for addends, size in zip(dimensions(value), shapes[name], strict=False)
            if len(addends) == 1 and isinstance(addends[0], str)
        }

    def _bounds(self, arrays: Mapping[str, Array]) -> tuple[dict[str, int], dict[str, int]]:
        """The value of each name that is an axis by itself, and a bound on each that is in any axis."""
        alone, most = dict[str, int](), dict[str, int]()
        for name, value in self._required.items():
            for addends, size in zip(dimensions(value), arrays[name].shape, strict=False):
                for addend in addends:
                    if isinstance(addend, str):
                        most[addend] = max(most.get(addend, 0), size)
                        if len(addends) == 1:
                            alone[addend] = size
        return alone, most


def _as_in_call(ranges: Mapping[str, WideRange], values: Mapping[str, int]) -> dict[str, WideRange | SameAs]:
    """For a model that broadcasts an axis, or needs two to be equal: a 1 stays 1, and equal sizes stay equal."""
    choices: dict[str, WideRange | SameAs] = dict(ranges)
    firsts = dict[int, str]()
    for name, value in values.items():
        if value == 1:
            choices[name] = WideRange(1, 1, 1)
        elif (first := firsts.setdefault(value, name)) != name:
            choices[name] = SameAs(first)
    return choices


def _range_of(size: Size) -> WideRange:
    """Of a size that grows with its symbols."""
    least = substitute(size, {symbol: symbol.low for symbol in symbols(size)})
    greatest = substitute(size, {symbol: symbol.high for symbol in symbols(size)})
    return WideRange(fixed(least), typical(size), fixed(greatest))


def _beside(whole: WideRange, kept: Size, value: int) -> WideRange:
    """The part of a range on the side of `kept` where `value` lies, or all of it if `kept` may be `value`."""
    low, usual, high = whole
    least, _, greatest = _range_of(kept)
    if value < least:
        high = min(high, least - 1)
    elif value > greatest:
        low = max(low, greatest + 1)
    return WideRange(low, min(max(usual, low), high), high)
