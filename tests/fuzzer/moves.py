"""The ways to grow a random graph. A move takes the draft `g` and one of its arrays, and adds a few ops."""

from string import ascii_lowercase

from op_case import DTYPES, FLOATS
from op_cases import APPROXIMATE_BINARY, BINARY, ELEMENTARY, UNARY

from fuzzer.operands import axes, axis, like, partner, places, ranked, some, two
from zyxc.compiler.ir.sizes import Expr, bounds, product

MOVES = {}
"""Each with how often it is made."""
ACTIVATIONS = ("relu", "sigmoid", "silu", "erf", "rsqrt", "gelu", "elu", "leaky_relu", "softplus")


def move(weight):
    def register(function):
        MOVES[function] = weight
        return function

    return register


@move(14)
def arithmetic(g, x):
    return g.op(g.pick("add", "add", "subtract", "multiply", "multiply", "divide", "maximum"), *two(g, x))


@move(9)
def binary(g, x):
    return g.op(g.pick(*BINARY, *APPROXIMATE_BINARY), *two(g, x))


@move(9)
def unary(g, x):
    return g.op(g.pick(*UNARY, *ELEMENTARY, "stop_gradient"), x)


@move(4)
def activation(g, x):
    op = g.pick(*ACTIVATIONS, "relu", "exp", "tanh")
    choices = {
        "gelu": {"approximate": ["tanh"]},
        "elu": {"alpha": [0.5]},
        "softplus": {"beta": [2], "threshold": [3]},
    }
    return g.op(op, x, **some(g, **choices.get(op, {})))


@move(4)
def choice(g, x):
    if g.chance(0.25):
        return x.clip(*(g.pick(None, partner(g, x), bound) for bound in (-1, 2)))
    condition = x if x.value.dtype == "bool" else g.op(g.pick("less", "equal", "greater_equal"), *two(g, x))
    return condition.where(*two(g, g.pick(x, partner(g, x))))


@move(5)
def cast(g, x):
    return g.op(g.pick("astype", "astype", "asarray"), x, dtype=g.pick(*DTYPES, *FLOATS, *[g.dtype] * 10))


@move(10)
def reduction(g, x):
    op = g.pick(
        *["sum"] * 5, "max", "max", "min", "mean", "prod", "var", "std", "any", "all", "count_nonzero"
    )
    op = g.pick(*[op] * 12, "argmax", "argmin", "logsumexp")
    attrs = {"axis": g.pick(None, axis(g, x), axis(g, x)) if op.startswith("arg") else axes(g, x)}
    if op in ("sum", "prod") and g.chance(0.3):
        attrs["dtype"] = g.pick(str(x.value.dtype), g.pick(*DTYPES))
    return g.op(
        op, x, **attrs, **some(g, keepdims=[True], **{"correction": [1]} if op in ("var", "std") else {})
    )


@move(6)
def row(g, x):
    op = g.pick("softmax", "log_softmax", "layer_norm", "rms_norm", "max", "sum", "sum", "argmax")
    if op.endswith("norm"):
        return g.op(
            op, x, *(like(g, x, *x.shape[-1:]) for _ in range(g.random.randint(0, 1 + (op[0] == "l"))))
        )
    if op.endswith("softmax"):
        return g.op(op, x, axis=g.pick(-1, axis(g, x)))
    reduced = g.op(op, x, axis=axis(g, x) if op == "argmax" else axes(g, x), keepdims=True)
    return g.op(g.pick("subtract", "multiply", "equal"), x, reduced)


@move(4)
def scan(g, x):
    op = g.pick("cumulative_sum", "cumulative_sum", "cumulative_prod", "sort", "argsort", "diff")
    if op == "diff":
        return x.diff(*[x] * g.pick(0, 0, 1, 2), axis=axis(g, x), n=g.pick(1, 1, 2))
    return g.op(
        op, x, axis=axis(g, x), **{"descending" if "sort" in op else "include_initial": g.chance(0.3)}
    )


@move(12)
def matmul(g, x):
    if len(x.shape) < 2:
        return x @ like(g, x, *x.shape, *[g.size()] * g.pick(0, 1, 1))
    *batch, rows, columns = x.shape
    batch = g.pick([], batch, [g.pick(1, size) for size in batch], [g.size(), *batch])
    way = g.random.randrange(6)
    if way == 0:
        return like(g, x, *batch, g.size(), rows) @ x
    if way == 1:
        return g.pick(lambda y: x @ y.T, lambda y: x.T @ y)(partner(g, x))
    return x @ (like(g, x, columns) if g.chance(0.1) else like(g, x, *batch, columns, g.size()))


@move(3)
def contraction(g, x):
    op, rank = g.pick("einsum", "einsum", "tensordot", "vecdot"), len(x.shape)
    if op == "vecdot":
        return x.vecdot(partner(g, x), axis=g.pick(-1, -1, -2))
    if op == "tensordot":
        count = g.random.randint(0, min(rank, 2))
        return x.tensordot(like(g, x, *x.shape[rank - count :], g.size()), axes=count)
    sizes = dict(zip(ascii_lowercase, [*x.shape, g.size(), g.size()], strict=False))
    others = [g.random.choices(list(sizes), k=g.pick(1, 2, 2, 3)) for _ in range(g.pick(0, 1, 1, 2))]
    words = [ascii_lowercase[:rank], *map("".join, others)]
    used = sorted(set("".join(words)))
    result = "".join(g.random.sample(used, g.random.randint(0, min(len(used), 3))))
    arrays = (like(g, x, *map(sizes.get, word)) for word in others)
    return x.einsum(*arrays, subscripts=f"{','.join(words)}->{result}")


@move(5)
def reshape(g, x):
    factors = []
    for size in x.shape:
        divisors = [n for n in range(2, min(size, 40)) if size % n == 0] if isinstance(size, int) else []
        factors += [divisor := g.pick(*divisors), size // divisor] if divisors else [size]
    if g.chance(0.3):
        g.random.shuffle(factors)
    cuts = sorted(g.random.randint(0, len(factors)) for _ in range(g.pick(0, 1, 1, 2, 2, 3)))
    return x.view(*(product(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)))


@move(5)
def transpose(g, x):
    if g.chance(0.6):
        return x.permute_dims(axes=g.random.sample(range(len(x.shape)), len(x.shape)))
    return x.T if g.chance(0.6) else x.moveaxis(source=axis(g, x), destination=axis(g, x))


def bounds_of_a_slice(g):
    return (
        g.pick(None, None, 0, 1, 2, -1, -3, g.size()),
        g.pick(None, None, None, -1, 16, g.size()),
        g.pick(1, 1, 1, 2, 3, -1, -2),
    )


@move(5)
def slice_(g, x):
    return x.slice(axis=axis(g, x), **dict(zip(("start", "stop", "step"), bounds_of_a_slice(g), strict=True)))


@move(3)
def pad(g, x):
    widths = [[g.pick(0, 0, 0, 1, 3, g.pick(2, g.size())) for _ in range(2)] for _ in x.shape]
    return x.pad(pad_width=widths, value=g.pick(0, 0, 2, g.pick(-0.0, "nan", "-inf")))


@move(4)
def join(g, x):
    along, op = axis(g, x), g.pick("concat", "concat", "stack")
    shape = list(x.shape)
    if op == "concat" and shape:
        shape[along] = g.size()
    arrays = [x, *(g.pick(like(g, x, *shape), g.pick(x, partner(g, x))) for _ in range(g.pick(1, 1, 2, 3)))]
    return g.op(op, *g.random.sample(arrays, len(arrays)), axis=along)


@move(8)
def rearrangement(g, x):
    along = axis(g, x)
    size = x.shape[along] if x.shape else 1
    counts = [g.pick(0, 1, 2) for _ in range(size)] if isinstance(size, int) and size < 70 else 2
    op, args, attrs = g.pick(
        ("flip", [], {"axis": axes(g, x)}),
        ("roll", [], {"shift": g.pick(1, -2, 17), "axis": g.pick(None, along)}),
        ("repeat", [], {"repeats": g.pick(2, 3, counts), "axis": along}),
        ("tile", [], {"repetitions": [g.pick(1, 1, 2, 3) for _ in range(g.pick(1, 2, 3))]}),
        (
            "broadcast_to",
            [],
            {"shape": [g.size(), *(g.size() if n == 1 else n for n in x.shape)][g.pick(0, 1) :]},
        ),
        ("expand_dims", [], {"axis": along}),
        ("squeeze", [], {"axis": [each for each, n in enumerate(x.shape) if n == 1]}),
        ("unstack", [], {"axis": along, "index": g.random.randrange(max(bounds(size)[0], 1))}),
        ("windows", [], {"axis": along, "size": g.pick(2, 3, 5, 20), **some(g, step=[2, 3], dilation=[2])}),
        (g.pick("tril", "triu"), [], some(g, k=[-2, 1, 3])),
        ("broadcast_arrays", [partner], {"index": g.pick(0, 1)}),
        (
            "meshgrid",
            [lambda g, x: like(g, x, g.size())],
            {"index": g.pick(0, 1), **some(g, indexing=["ij"])},
        ),
    )
    return g.op(op, x, *(arg(g, x) for arg in args), **attrs)


@move(6)
def lookup(g, x):
    x = x if x.shape else ranked(g, x, 2)
    along = g.random.randrange(len(x.shape))
    if g.chance(0.25):
        shape = [g.size() if each == along else g.pick(size, size, 1) for each, size in enumerate(x.shape)]
        computed = g.op(g.pick("argmax", "argmin"), x, axis=along, keepdims=True) if g.chance(0.3) else None
        return x.take_along_axis(computed or places(g, x.shape[along], *shape), axis=along)
    indices = places(g, x.shape[along], *(g.size() for _ in range(g.pick(0, 1, 1, 1, 2))))
    taken = x.take(indices, axis=along)
    if g.chance(0.55):
        return taken
    return g.op(
        g.pick("scatter_add", "scatter_add", "scatter"),
        x,
        indices,
        g.pick(taken, partner(g, taken)),
        axis=along,
    )


@move(4)
def item(g, x):
    key, arrays, count = [], [], g.size()
    for size in x.shape[: g.random.randint(1, 4)]:
        key += [g.pick(["slice", None, None, None], ["slice", *bounds_of_a_slice(g)], g.pick(0, -1), "array")]
        arrays += [places(g, size, count)] if key[-1] == "array" else []
        key += [None] * g.chance(0.1)
    taken = x.getitem(*arrays, key=key)
    if g.chance(0.4):
        return taken
    return g.op(
        g.pick("setitem", "additem"),
        x,
        g.pick(2, like(g, x, *taken.shape[g.pick(0, 0, 1) :])),
        *arrays,
        key=key,
    )


@move(2)
def search(g, x):
    if g.chance(0.5):
        return g.op(
            "one_hot",
            x if x.value.dtype.is_integer else x.argmax(axis=-1),
            num_classes=g.size(),
            dtype=g.dtype,
        )
    return like(g, x, g.size()).sort().searchsorted(x, **some(g, side=["right"]))


@move(4)
def creation(g, x):
    shape, dtype = list(x.shape), g.pick(str(x.value.dtype), g.dtype)
    rows, columns = [1, 1, *shape][-2:]
    elements = (
        [g.pick(0, 1, 2, 5) for _ in range(columns)] if isinstance(columns, int) and columns < 200 else 3
    )
    op, args, attrs = g.pick(
        (g.pick("zeros", "ones", "empty"), [], {"shape": shape}),
        (g.pick("zeros_like", "ones_like", "empty_like"), [x], {}),
        ("full", [], {"shape": shape, "fill_value": g.pick(2, 0.5)}),
        ("full_like", [x], {"fill_value": g.pick(3, "-inf")}),
        ("arange", [], g.pick({"stop": columns}, {"start": columns, "stop": 0, "step": -1})),
        ("linspace", [], {"start": -1, "stop": 3, "num": columns, "endpoint": g.chance(0.5)}),
        ("eye", [], {"n_rows": rows, "n_cols": columns, "k": g.pick(0, 0, 1, -2)}),
        ("constant", [], {"value": elements}),
        ("size", [], {"value": columns}),
        ("random_bits", None, {"shape": shape}),
    )
    if args is None:
        made = g.input(2, dtype="uint64", style="real").random_bits(**attrs).remainder(5).astype(dtype=dtype)
    else:
        made = g.op(op, *args, **attrs, dtype=dtype)
    return g.op(g.pick("add", "multiply", "maximum", "less"), *g.random.sample([x, made], 2))


@move(6)
def window(g, x):
    rank = len(x.shape) - 2 if 3 <= len(x.shape) <= 5 and g.chance(0.7) else g.pick(1, 2, 2, 2, 3)
    x = ranked(g, x, rank + 2)

    def each(*choices):
        return [g.pick(*choices) for _ in range(rank)]

    kind, kernel = (
        g.pick(*["conv"] * 4, "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool"),
        each(1, 2, 3, 3),
    )
    op, attrs = f"{kind}{rank}d", some(g, stride=[2, each(1, 2, 3)], padding=[1, each(0, 1)])
    if kind == "adaptive_avg_pool":
        return g.op(op, x, output_size=kernel)
    attrs |= some(g, count_include_pad=[False]) if kind == "avg_pool" else some(g, dilation=[1, each(1, 2)])
    if kind.endswith("pool"):
        return g.op(op, x, kernel_size=kernel, ceil_mode=g.chance(0.3), **attrs)
    channels = x.shape[1]
    groups = g.pick(1, 1, 1, 2, channels)
    if isinstance(groups, Expr) or not groups or channels % groups != 0:
        groups = 1
    width = g.size() if groups == 1 else g.pick(1, 1, 2, 16)
    shape = (width * groups, channels // groups) if kind == "conv" else (channels, width)
    attrs |= (
        some(g, output_padding=[0, 1]) if kind != "conv" else {"padding": "same"} if g.chance(0.1) else {}
    )
    bias = [like(g, x, width * groups)] if g.chance(0.4) else []
    return g.op(op, x, like(g, x, *shape, *kernel), *bias, groups=groups, **attrs)


@move(3)
def attention(g, x):
    query = x if len(x.shape) >= 2 else ranked(g, x, g.pick(2, 3, 4))
    *batch, rows, width = query.shape
    attrs, length = some(g, is_causal=[True], scale=[0.125, 0.1]), g.pick(rows, g.size())
    if batch and g.chance(0.2):
        batch[-1], attrs["enable_gqa"] = batch[-1] // 2 if batch[-1] % 2 == 0 else 1, True
    key, value = (like(g, query, *batch, length, size) for size in (width, g.pick(width, width, g.size())))
    masks = [g.input(g.pick(rows, 1), length, dtype=g.pick("bool", "float32"))] if g.chance(0.3) else []
    return query.scaled_dot_product_attention(key, value, *masks, **attrs)
