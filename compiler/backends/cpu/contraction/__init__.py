"""Matmuls and convolutions."""
