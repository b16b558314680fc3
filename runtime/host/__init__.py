"""Describes this machine, and the targets that users name."""
