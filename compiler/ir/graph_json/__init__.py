"""The graph.json format: text to document, document to graph, and graph to document."""

from zyxc.compiler.ir.graph import NamedGraph
from zyxc.compiler.ir.graph_json.reader import read_graph
from zyxc.compiler.ir.graph_json.text import decode_json, lines_of_names
from zyxc.compiler.ir.graph_json.writer import write_graph

__all__ = ["decode_json", "parse_graph", "read_graph", "write_graph"]


def parse_graph(data: bytes, file: str | None = None) -> NamedGraph:
    """If it is told the name of the `file`, the result has the lines of its nodes."""
    document = decode_json(data)
    lines = {} if file is None else lines_of_names(data, document)
    return read_graph(document, lines={entry: f"{file}:{line}" for entry, line in lines.items()})
