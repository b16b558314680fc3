"""Writes down what a plan is and how it came to be."""
