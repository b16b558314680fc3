"""`Tensor` and all that records, differentiates and runs it.

From the bottom up: `signature` types an op, `node` holds what was recorded, `trace` turns nodes into a graph,
`executables` finds that graph's plan, `realize` decides what to compute and keep, and `record` when. `base` has
a Tensor's operators, on which `zyxc._numpy` builds, and `tensor` joins the two in the class that users hold.
`autodiff` and `tracing` (for `jit`) open scopes in which ops are lazy.
"""

from zyxc._machine import check_machine

check_machine()
