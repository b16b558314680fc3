"""Runs each kernel on random inputs before its plan is served, and holds it to the reference."""
