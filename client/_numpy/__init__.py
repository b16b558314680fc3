"""NumPy on Tensors and on `jit`'s tracers.

`table.py` has a row for each function: its form, which records it as ops, and what a trace must know of it. Forms
of more than a line are in the file of their family, and `ufuncs.py` has the ufuncs. `dispatch.py` serves NumPy's
protocols from the table. All of it lies below `Tensor`, which hands each form the means to record (`form.py`).
"""
