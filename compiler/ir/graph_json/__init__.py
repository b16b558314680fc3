"""The graph.json format: text to document, document to graph, and graph to document."""

from zyxc.compiler.ir.graph import NamedGraph
from zyxc.compiler.ir.graph_json.reader import read_graph
from zyxc.compiler.ir.graph_json.text import decode_json
from zyxc.compiler.ir.graph_json.writer import write_graph

__all__ = ["decode_json", "parse_graph", "read_graph", "write_graph"]


def parse_graph(data: bytes) -> NamedGraph:
    return read_graph(decode_json(data))
