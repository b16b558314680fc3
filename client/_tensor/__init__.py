"""`Tensor` and all that records, differentiates and runs it.

From the bottom up: `signature` types an op, `node` holds what was recorded, `trace` turns nodes into a graph,
`executables` finds that graph's plan, `realize` decides what to compute and keep, and `record` when. `tensor`
is the handle that users hold. `tape`, `grad` and `tracing` (for `jit`) open scopes in which ops are lazy. The
remaining modules are the array namespace, and NumPy's functions in terms of it.
"""
