"""A user's local daemon."""
