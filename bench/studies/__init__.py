"""Measurements other than the race, one in each file."""
