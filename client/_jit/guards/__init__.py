"""Finds the state that a call depends on, and checks it in every later call."""
