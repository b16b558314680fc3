"""The public ops, each written once from primitives."""
