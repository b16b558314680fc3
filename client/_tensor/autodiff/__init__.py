"""Tapes and gradients."""
