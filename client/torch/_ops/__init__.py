"""The lowering of each ATen op."""
