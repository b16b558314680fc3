"""Cases for the rules of identities.egg, views.egg and selections.egg."""

from tests.rules.harness import case
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.primitives.attributes import NewShape, Slice


def matrix(g):
    return g.input(*g.sizes(2))


def shuffled(g, rank=4):
    """A permutation that moves something."""
    axes = g.random.sample(range(rank), rank)
    return axes if axes != sorted(axes) else shuffled(g, rank)


def choice(g, condition):
    x = matrix(g)
    return g.op("where", g.op("full", shape=list(x.shape), fill_value=condition), x, g.input(*x.shape))


case("multiply-one")(lambda g: matrix(g) * 1)
case("one-multiply")(lambda g: g.op("multiply", 1, matrix(g)))
case("divide-one")(lambda g: matrix(g) / 1)
case("subtract-zero")(lambda g: [matrix(g) - 0, matrix(g) - -0.0])
case("add-zero")(lambda g: [matrix(g) + 0, matrix(g) + -0.0, g.op("add", -0.0, matrix(g))])
case("negate-twice")(lambda g: matrix(g).negative().negative())
case("maximum-same")(lambda g: (x := matrix(g)).maximum(x))
case("minimum-same")(lambda g: (x := matrix(g)).minimum(x))
case("where-same")(lambda g: (x := matrix(g)).less(0).where(x, x))
case("where-true")(lambda g: choice(g, True))
case("where-false")(lambda g: choice(g, False))
case("divide-power-of-two")(lambda g: [matrix(g) / c for c in (8, -0.25, 3, 2.0**-20, 2.0**-140, 2.0**127)])


@case("reshape-reshape")
def reshapes(g):
    a, b = g.sizes(2)
    return g.input(a, b).view(-1).view(b, 1, a)


@case("reshape-same")
def reshape_to_its_own_shape(g):
    x = matrix(g)
    x.value = x.value.apply(prims.RESHAPE, attrs=NewShape(x.shape))
    return x


@case("broadcast-broadcast")
def broadcasts(g):
    a, b, c = g.sizes(3)
    return g.input(1, b, 1).broadcast_to(shape=[a, b, 1]).broadcast_to(shape=[a, b, c])


@case("permute-permute")
def permutations(g):
    x = g.input(*g.sizes(4))
    return x.permute_dims(axes=shuffled(g)).permute_dims(axes=shuffled(g)), x.T.T


@case("permute-as-reshape")
def moved_ones(g):
    a, b = g.sizes(2)
    x = g.input(1, a, 1, b)
    return x.permute_dims(axes=[1, 2, 3, 0]), x.permute_dims(axes=shuffled(g))


@case("permute-unary")
def function_between_permutations(g):
    return g.input(*g.sizes(4)).permute_dims(axes=shuffled(g)).abs().permute_dims(axes=shuffled(g))


@case("permute-binary")
def permuted_operands(g):
    [n], axes = g.sizes(1), shuffled(g)
    x, y = (g.input(n, n, n, n) for _ in range(2))
    x = x.permute_dims(axes=axes)
    return x - y.permute_dims(axes=axes), x.less(y.permute_dims(axes=shuffled(g)))


@case("permute-add")
def transposed_update(g):
    m, k, n = g.sizes(3)
    return (g.input(m, n) + g.input(m, k) @ g.input(k, n)).T


@case("permute-reduce")
def reductions_of_a_permutation(g):
    x = g.input(*g.sizes(4)).permute_dims(axes=shuffled(g))
    return x.sum(axis=g.random.sample(range(4), 2), dtype=g.dtype), x.argmax(axis=g.random.randrange(4))


@case("reshape-add")
def sum_of_projections(g):
    b, t, k, n = g.sizes(4)
    return g.input(b, t, k) @ g.input(k, n) + g.input(b, t, n) @ g.input(n, n)


@case("reshape-sum")
def total_of_a_reshape(g):
    m, k, n = g.sizes(3)
    return (g.input(m, k) @ g.input(k, n)).view(n, 1, m).sum(dtype=g.dtype)


@case("slice-whole")
def slice_of_everything(g):
    x = matrix(g)
    x.value = x.value.apply(prims.SLICE, attrs=Slice(1, 0, 1, x.shape[1]))
    return x, x.flip(), x.slice(axis=0, stop=-1)


@case("slice-slice")
def slices(g):
    first, second = (g.random.choice([2, 3, -1, -2]) for _ in range(2))
    x = g.input(*g.sizes(2, 30, 40)).slice(axis=1, start=12, step=first)
    return x.slice(axis=1, start=2, step=second), x.slice(axis=0, start=2)


@case("slice-concat-first", "slice-concat-second")
def slices_of_a_concat(g):
    m, n, k = g.sizes(3, 3)
    x = g.input(k, m).concat(g.input(k, n), axis=1)
    bounds = [(0, m, 1), (m, None, 2), (m - 1, m + 1, 1), (m, 0, -1), (None, m - 1, -1), (m - 1, None, -2)]
    return [x.slice(axis=0, stop=1), *(x.slice(axis=1, start=a, stop=b, step=c) for a, b, c in bounds)]


@case("pads-as-concat")
def gradient_of_a_split(g):
    rows, *widths = g.sizes(5)

    def total(starts, value=0):
        parts = [
            g.input(rows, n).pad(pad_width=[[0, 0], [start, sum(widths) - start - n]], value=value)
            for start, n in zip(starts, widths, strict=True)
        ]
        g.random.shuffle(parts)
        return sum(parts[1:], parts[0])

    starts = [sum(widths[:i]) for i in range(4)]
    return total(starts), total(starts, value=1), total([*starts[:3], starts[3] - 1])


def selected(name, build):
    """A slice and a take of one axis of what `build` makes. That axis is long, so that they leave most out."""

    def sliced(g):
        x, axis = build(g, g.random.randint(12, 16))
        return x.slice(axis=axis, start=g.random.choice([4, 8]), step=g.random.choice([3, -3]))

    def taken(g):
        x, axis = build(g, n := g.random.randint(12, 16))
        return x.take(g.indices(-n, n, *g.sizes(1)), axis=axis)

    case(name)(sliced)
    case(name)(taken)


def permutation(g, n):
    axes = shuffled(g)
    return g.input(n, *g.sizes(3)).abs().permute_dims(axes=axes), axes.index(0)


def reshape(g, n):
    a, b = g.sizes(2)
    return g.input(a, b, n, n).abs().view(b, 1, a, n, n), g.random.choice([3, 4])


selected("select-stretched", lambda g, n: (g.input(3, 1).broadcast_to(shape=[3, n]), 1))
selected("select-broadcast", lambda g, n: (g.input(n, 1).broadcast_to(shape=[n, n]), 0))
selected("select-unary", lambda g, n: (g.input(n, n).negative(), g.random.randrange(2)))
selected("select-cast", lambda g, n: (g.input(n, n).astype(dtype="bool"), g.random.randrange(2)))
selected("select-binary", lambda g, n: (g.input(n, n) - g.input(n), g.random.randrange(2)))
selected("select-where", lambda g, n: (g.input(n, dtype="bool").where(g.input(n, n), 2), 1))
selected("select-permute", permutation)
selected("select-reshape", reshape)
selected("select-concat", lambda g, n: (g.input(n, 2).concat(g.input(n, n), axis=1), 0))
selected("select-pad", lambda g, n: (g.input(n, n).pad(pad_width=[[1, 2], [0, 0]], value=3), 1))
selected("select-take", lambda g, n: (g.input(2, 5, 3).take(g.indices(-5, 5, 3, n), axis=1), 2))
selected("select-reduce", lambda g, n: (g.input(n, n, n).max(axis=1, keepdims=True), g.random.choice([0, 2])))
selected("select-along", lambda g, n: (g.input(n, n).argsort(axis=1), 0))
selected("select-rows", lambda g, n: (g.input(2, n, n) @ g.input(2, n, n), 1))
selected("select-columns", lambda g, n: (g.input(2, n, n) @ g.input(2, n, n), 2))
selected("select-batch", lambda g, n: (g.input(n, n, 3) @ g.input(n, 3, n), 0))
selected("select-batch-rows", lambda g, n: (g.input(n, n, 3) @ g.input(3, n), g.random.randrange(2)))
case("select-fill", after=("select-binary",))(lambda g: (g.input(9, 3) * 3).slice(axis=0, stop=2))


@case("take-flat")
def takes_of_other_ranks(g):
    x = g.input(3, 60).abs()
    return x.take(g.indices(-60, 60, *g.sizes(2, 2, 5)), axis=1), x.take(g.indices(-60, 60), axis=1)
