"""The error for a use of NumPy that cannot be recorded."""

from zyxc.compiler.ir.errors import Error


class UnsupportedError(Error, NotImplementedError):
    """`jit` catches it and runs the function uncompiled. Elsewhere, NumPy itself is given the values."""
