"""Explains a plan, for `zyxc explain` and for the dashboard: as words, as JSON or as a page."""
