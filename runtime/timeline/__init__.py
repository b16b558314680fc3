"""Times the launches within a real call, for its user."""
