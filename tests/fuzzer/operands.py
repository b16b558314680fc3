"""Picks what an op takes beside the array that it starts from. `g` is the draft."""

from op_case import DTYPES, FLOATS

from zyxc.compiler.ir.sizes import with_axis

NUMBERS = (0, 1, 1, 2, 2, 3, -1, 7, 0.5, 0.1, -0.0, 0.25, -2.5, 1e4, 1e-30, True, float("inf"), float("nan"))


def axis(g, x):
    return g.random.randrange(-len(x.shape), len(x.shape)) if x.shape else 0


def axes(g, x):
    return g.pick([axis(g, x)], [-1], None, [each for each in range(len(x.shape)) if g.chance(0.5)])


def some(g, **choices):
    """Attributes, each of which is left out or one of its choices."""
    return {name: g.pick(*values) for name, values in choices.items() if g.chance(0.5)}


def operand(g, *shape, dtype=None):
    """A new array of this shape, which may be a view or a function of an input."""
    way, order = g.random.randrange(14), g.random.sample(range(len(shape)), len(shape))
    if way == 4:
        narrow = g.input(*(g.pick(size, 1) for size in shape), dtype=dtype)
        return narrow.broadcast_to(shape=shape)
    if way == 5 and shape:
        along = order[0]
        before = g.pick(1, shape[along] // 2)
        inner = g.input(*with_axis(shape, along, shape[along] - before), dtype=dtype)
        if g.chance(0.5):
            return inner.concat(g.input(*with_axis(shape, along, before), dtype=dtype), axis=along)
        return inner.pad(pad_width=[[before * (each == along), 0] for each in range(len(shape))])
    if way == 6:
        return g.input(*shape, dtype=g.pick(*DTYPES, *FLOATS)).astype(dtype=dtype or g.dtype)
    if way < 2:
        turned = g.input(*(shape[each] for each in order), dtype=dtype)
        return turned.permute_dims(axes=[order.index(each) for each in range(len(shape))])
    if way == 2 and shape:
        longer = [size * 2 + 1 if each == order[0] else size for each, size in enumerate(shape)]
        return g.input(*longer, dtype=dtype).slice(axis=order[0], start=1, step=2)
    return (
        g.op(g.pick("abs", "flip"), g.input(*shape, dtype=dtype))
        if way == 3
        else g.input(*shape, dtype=dtype)
    )


def partner(g, x):
    """An array that broadcasts with `x`."""
    tails = [
        y
        for y in g.names
        if all(1 in (a, b) or a == b for a, b in zip(y.shape[::-1], x.shape[::-1], strict=False))
    ]
    if g.chance(0.5):
        return g.pick(*[y for y in tails if y.shape == x.shape] if g.chance(0.6) else tails)
    shape = [g.size() if size == 1 and g.chance(0.3) else size if g.chance(0.7) else 1 for size in x.shape]
    dtype = g.pick(*DTYPES) if g.chance(0.1) else str(x.value.dtype)
    return operand(g, *shape[g.pick(0, g.random.randint(0, len(shape))) :], dtype=dtype)


def two(g, x):
    return g.random.sample([x, partner(g, x) if g.chance(0.75) else g.pick(*NUMBERS)], 2)


def like(g, x, *shape):
    return operand(g, *shape, dtype=str(x.value.dtype))


def places(g, size, *shape):
    """Indices into an axis of this size: an input, or now and then computed."""
    if g.chance(0.2) and isinstance(size, int) and size:
        return g.input(*shape, dtype="int64").remainder(size)
    dtype = g.pick("int64", "int64", "int32", "int16", "uint32", "uint64")
    return g.indices(0 if dtype[0] == "u" else -size, size, *shape, dtype=dtype)


def ranked(g, x, rank):
    """`x` with this rank, or else a new array."""
    if len(x.shape) == rank:
        return x
    if len(x.shape) == rank - 1 and g.chance(0.5):
        return x.expand_dims(axis=g.pick(0, 0, 1) if x.shape else 0)
    return like(g, x, *g.shape(rank))
