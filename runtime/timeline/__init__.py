"""Times the launches within a real call, for its user. A plan that is not being profiled runs none of this."""
