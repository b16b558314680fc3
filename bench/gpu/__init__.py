"""Checks and races the CUDA back end on a GPU. Run it with `python -m bench.gpu`.

From saved plans it imports nothing but zyxc's runtime, CuPy, llvmlite, NumPy and PyTorch.
"""
