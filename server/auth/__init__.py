"""Decides which requests are let in."""
