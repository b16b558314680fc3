"""The graph: its types, primitives, ops, file format, hash and reference evaluator."""
