"""Cases for the rules of attention.egg."""

from tests.rules.harness import case

MINUS_INFINITY = float("-inf")


def operands(g):
    b, m, n, d = g.sizes(4)
    return g.input(b, m, d), g.input(b, n, d), g.input(b, n, d)


@case("attend")
def plain(g):
    q, k, v = operands(g)
    return (q @ k.T).softmax() @ v


@case("attend-divided-late")
def divided_late(g):
    q, k, v = operands(g)
    scores = q @ k.T
    powers = (scores - scores.max(axis=-1, keepdims=True)).exp()
    return powers @ v / powers.sum(axis=-1, keepdims=True)


@case("attend-half")
def in_half_precision(g):
    q, k, v = (x.astype(dtype="float16") for x in operands(g))
    return (q @ k.T).softmax() @ v


@case("all-masked")
def masked_rows(g):
    m, n = g.sizes(2, 2, 3)
    scores = g.input(m, n, dtype="bool").where(g.input(m, n), MINUS_INFINITY)
    return scores.equal(MINUS_INFINITY).all(axis=-1), scores.max(axis=-1)


@case("all-masked")
def masked_rows_that_are_widened(g):
    m, n = g.sizes(2, 2, 3)
    scores = g.input(m, n, dtype="bool").where(g.input(m, n).astype(dtype="float16"), MINUS_INFINITY)
    return scores.equal(MINUS_INFINITY).all(axis=-1), scores.astype(dtype="float32").max(axis=-1)


@case("guard-after-attention", "keep-after-attention", skips=True)
def guarded(g):
    q, k, v = operands(g)
    weights, rows = (q @ k.T).softmax(), g.input(*q.shape[:-1], 1, dtype="bool")
    return rows.where(0, weights) @ v, rows.where(weights, 0) @ v


@case("attend-guarded", after=("attend",))
def guarded_by_its_highest_score(g):
    return guarded_attention(g, *operands(g))


@case("attend-guarded-half", after=("attend-half",))
def guarded_in_half_precision(g):
    return guarded_attention(g, *(x.astype(dtype="float16") for x in operands(g)))


def guarded_attention(g, q, k, v):
    scores = g.input(*q.shape[:-1], 1, dtype="bool").where(q @ k.T, MINUS_INFINITY)
    return scores.max(axis=-1, keepdims=True).equal(MINUS_INFINITY).where(0, scores.softmax() @ v)


@case("guard-after-sum", "keep-after-sum", skips=True)
def guarded_gradient(g):
    m, n = g.sizes(2)
    weights, x, rows = g.input(m, n).softmax(), g.input(m, n), g.input(m, 1, dtype="bool")
    return [(kept * weights).sum(axis=-1) for kept in (rows.where(0, x), rows.where(x, 0))]


@case("attend-with-totals", "softmax-gradient-from-output", "attend-back", after=("attend",))
def with_gradient(g):
    return attention_and_gradient(g, *operands(g))


@case("softmax-gradient-from-output", "attend-back", after=("attend",))
def with_gradient_of_one_feature(g):
    b, m, n = g.sizes(3)
    return attention_and_gradient(g, g.input(b, m, 1), g.input(b, n, 1), g.input(b, n, 1))


@case("attend-with-reshaped-totals", "reshaped-gradient-from-output", after=("attend",))
def with_gradient_between_views(g):
    b, h, m, n, d = g.sizes(5)
    q, k, v, gradient = (g.input(b * h, length, d) for length in (m, n, n, m))
    weights = (q @ k.T).view(b, h, m, n).softmax()
    p, dp = weights.view(b * h, m, n), (gradient @ v.T).view(b, h, m, n)
    return p @ v, p.T @ gradient, (dp * weights).sum(axis=-1, keepdims=True)


def attention_and_gradient(g, q, k, v):
    p, gradient = (q @ k.T).softmax(), g.input(*q.shape)
    dp = gradient @ v.T
    ds = p * (dp - (dp * p).sum(axis=-1, keepdims=True))
    return p @ v, ds @ k, (q.T @ ds).T, p.T @ gradient
