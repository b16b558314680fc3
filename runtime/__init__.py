"""Runs plans on arrays, and times kernels."""
