"""The tracers, which a function sees in the place of arrays, numbers and modules."""
