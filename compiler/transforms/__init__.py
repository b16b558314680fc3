"""Transformations that users ask for, from a graph to a graph that computes something else."""
