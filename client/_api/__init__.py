"""`compile`, `load` and the `Program` that they give."""
