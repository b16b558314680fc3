"""Equality saturation: loads a graph into egglog, runs the rules, and reads the e-graph back."""
