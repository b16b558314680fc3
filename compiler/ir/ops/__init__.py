"""The public ops, each written once from primitives. `schema.py` says how a signature describes one."""

from collections.abc import Mapping, Sequence

from zyxc.compiler.ir.builder import Builder
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.ops import (
    creation,
    elementwise,
    indexing,
    linear_algebra,
    logic,
    nn,
    reductions,
    shapes,
)
from zyxc.compiler.ir.ops.attributes import NamedSizes
from zyxc.compiler.ir.ops.elementwise import binary, floating, rounding
from zyxc.compiler.ir.ops.extents import check_limits
from zyxc.compiler.ir.ops.messages import unknown
from zyxc.compiler.ir.ops.promotion import float_type, number_type, quotient_type
from zyxc.compiler.ir.ops.schema import Op, Result, Schema, schema_of

OPS: dict[str, Op] = {
    "arange": creation.arange,
    "asarray": creation.asarray,
    "constant": creation.constant,
    "eye": creation.eye,
    "full": creation.full,
    "full_like": creation.full_like,
    "linspace": creation.linspace,
    "size": creation.size,
    "empty": creation.filled(0),
    "empty_like": creation.filled_like(0),
    "zeros": creation.filled(0),
    "zeros_like": creation.filled_like(0),
    "ones": creation.filled(1),
    "ones_like": creation.filled_like(1),
    "tril": creation.triangle(logic.less_equal),
    "triu": creation.triangle(logic.greater_equal),
    "abs": elementwise.abs_,
    "add": elementwise.add,
    "astype": elementwise.astype,
    "clip": elementwise.clip,
    "conj": elementwise.conj,
    "imag": elementwise.imag,
    "logaddexp": elementwise.logaddexp,
    "multiply": elementwise.multiply,
    "negative": elementwise.negative,
    "positive": elementwise.positive,
    "pow": elementwise.pow_,
    "real": elementwise.real,
    "reciprocal": elementwise.reciprocal,
    "round": elementwise.round_,
    "sign": elementwise.sign,
    "square": elementwise.square,
    "subtract": elementwise.subtract,
    "acos": floating("acos"),
    "acosh": floating("acosh"),
    "asin": floating("asin"),
    "asinh": floating("asinh"),
    "atan": floating("atan"),
    "atanh": floating("atanh"),
    "cos": floating("cos"),
    "cosh": floating("cosh"),
    "erf": floating("erf"),
    "exp": floating("exp"),
    "expm1": floating("expm1"),
    "log": floating("log"),
    "log10": floating("log10"),
    "log1p": floating("log1p"),
    "log2": floating("log2"),
    "sin": floating("sin"),
    "sinh": floating("sinh"),
    "sqrt": floating("sqrt"),
    "tan": floating("tan"),
    "tanh": floating("tanh"),
    "ceil": rounding("ceil"),
    "floor": rounding("floor"),
    "trunc": rounding("trunc"),
    "atan2": binary("atan2", float_type),
    "copysign": binary("copysign", float_type),
    "hypot": binary("hypot", float_type),
    "nextafter": binary("nextafter", float_type),
    "divide": binary("divide", quotient_type),
    "floor_divide": binary("floor_divide", number_type),
    "remainder": binary("remainder", number_type),
    "maximum": binary("maximum"),
    "minimum": binary("minimum"),
    "bitwise_and": binary("bitwise_and", kinds="biu"),
    "bitwise_or": binary("bitwise_or", kinds="biu"),
    "bitwise_xor": binary("bitwise_xor", kinds="biu"),
    "bitwise_left_shift": binary("bitwise_left_shift", number_type, kinds="iu"),
    "bitwise_right_shift": binary("bitwise_right_shift", number_type, kinds="iu"),
    "logical_and": binary("bitwise_and", logic.truth_type),
    "logical_or": binary("bitwise_or", logic.truth_type),
    "logical_xor": binary("bitwise_xor", logic.truth_type),
    "bitwise_invert": logic.bitwise_invert,
    "equal": logic.equal,
    "greater": logic.greater,
    "greater_equal": logic.greater_equal,
    "isfinite": logic.isfinite,
    "isinf": logic.isinf,
    "isnan": logic.isnan,
    "less": logic.less,
    "less_equal": logic.less_equal,
    "logical_not": logic.logical_not,
    "not_equal": logic.not_equal,
    "signbit": logic.signbit,
    "where": logic.where,
    "all": reductions.all_,
    "any": reductions.any_,
    "count_nonzero": reductions.count_nonzero,
    "mean": reductions.mean,
    "prod": reductions.prod,
    "std": reductions.std,
    "sum": reductions.sum_,
    "var": reductions.var,
    "max": reductions.extremum("max"),
    "min": reductions.extremum("min"),
    "argmax": reductions.extremum_position("argmax"),
    "argmin": reductions.extremum_position("argmin"),
    "broadcast_arrays": shapes.broadcast_arrays,
    "broadcast_to": shapes.broadcast_to,
    "concat": shapes.concat,
    "expand_dims": shapes.expand_dims,
    "flip": shapes.flip,
    "matrix_transpose": shapes.matrix_transpose,
    "meshgrid": shapes.meshgrid,
    "moveaxis": shapes.moveaxis,
    "pad": shapes.pad,
    "permute_dims": shapes.permute_dims,
    "reshape": shapes.reshape,
    "slice": shapes.slice_,
    "squeeze": shapes.squeeze,
    "stack": shapes.stack,
    "tile": shapes.tile,
    "unstack": shapes.unstack,
    "diff": indexing.diff,
    "repeat": indexing.repeat,
    "roll": indexing.roll,
    "scatter_add": indexing.scatter_add,
    "searchsorted": indexing.searchsorted,
    "take": indexing.take,
    "take_along_axis": indexing.take_along_axis,
    "matmul": linear_algebra.matmul,
    "tensordot": linear_algebra.tensordot,
    "vecdot": linear_algebra.vecdot,
    "gelu": nn.gelu,
    "layer_norm": nn.layer_norm,
    "log_softmax": nn.log_softmax,
    "relu": nn.relu,
    "rms_norm": nn.rms_norm,
    "rsqrt": nn.rsqrt,
    "sigmoid": nn.sigmoid,
    "silu": nn.silu,
    "softmax": nn.softmax,
}


def find_op(name: str) -> Schema:
    if name not in OPS:
        raise BadValueError(unknown("op", name, OPS))
    return schema_of(OPS[name])


def apply_op(
    builder: Builder,
    name: str,
    args: Sequence[object],
    attrs: Mapping[str, object],
    sizes: NamedSizes | None = None,
) -> Result:
    """Adds the op's primitives to `builder`, or raises a `BadInputError` that the caller gives a place.

    An argument is a `Value`, a Python number, or None for an optional one. `sizes` are the names that
    attributes may use. An op with several results returns a tuple, unless it is given an `index`.
    """
    first = len(builder.nodes)
    result = find_op(name).call(builder, args, attrs, sizes or {})
    for node in builder.nodes[first:]:
        check_limits(node.type)
    return result
