"""The passes that run before the search, since they are always needed or always a gain."""
