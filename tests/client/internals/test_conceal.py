"""A graph means the same once its private constants have been folded and made inputs."""

import pytest
from op_cases import op_cases

from zyxc._privacy.conceal import conceal
from zyxc.compiler.ir.builder import Builder
from zyxc.compiler.ir.canonical import canonicalize, structural_hash
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Input, TensorType
from zyxc.compiler.ir.graph_json import read_graph, write_graph
from zyxc.compiler.ir.ops import apply_op
from zyxc.compiler.ir.reference import evaluate


def with_private_numbers(case, open_inputs):
    """The case's graph and its inputs. Those after the first `open_inputs` are private constants."""
    builder, arrays = Builder(), list(case.inputs.values())
    values = [builder.input(Input(TensorType(DType.of(x.dtype), x.shape))) for x in arrays[:open_inputs]]
    named = dict(zip(case.inputs, [*values, *map(builder.private, arrays[open_inputs:])], strict=True))
    [node] = case.document["nodes"]
    with builder.hiding():
        y = apply_op(builder, node["op"], [named.get(x, x) for x in node["args"]], node["attrs"])
    return builder.finish([y]), arrays


@pytest.mark.parametrize("open_inputs", [0, 1])
def test_each_op_gives_numpys_result_and_the_hash_that_a_server_finds(open_inputs):
    for case in list(op_cases())[open_inputs::3]:
        graph, arrays = with_private_numbers(case, open_inputs)
        canonical, private = conceal(read_graph(write_graph(graph)).graph)
        inputs = [private[n] if n in private else arrays[at] for n, at in enumerate(canonical.input_origins)]
        case.check(*evaluate(canonical.graph, inputs))
        received = canonicalize(read_graph(write_graph(canonical.graph)).graph).graph
        assert structural_hash(received) == structural_hash(canonical.graph), case.id
