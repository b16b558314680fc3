"""Matmuls and convolutions, as one tiled contraction.

`schedules.py` proposes its parameters, and `tiled_kernel.py` writes its loops. `operands.py` brings the operands to
a register tile of `tiles.py`, which multiplies them with one of the instructions in `microkernels.py`.
"""
