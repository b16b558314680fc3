"""Keeps users' numbers out of the graphs that are hashed and sent."""
