"""Runs, checks and times the contenders, and writes the results."""
