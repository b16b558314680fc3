"""Generates tiled attention and its gradient."""
