"""Turns a graph into a plan. `pipeline` is the entry; importing the package itself loads nothing."""
