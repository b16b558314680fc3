"""Runs a graph.json in each library, op for op as written, with the library's own best op for each.

A runner takes a graph and its inputs, does all that can be done ahead, and returns the call to time. Frozen
inputs become constants, and the others are put in the library's own array type beforehand.
The `training_` runners take a `Task` instead, and each of their calls is the next step of training.
"""
