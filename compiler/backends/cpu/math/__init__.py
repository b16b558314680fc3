"""The elementwise primitives on whole vectors."""
