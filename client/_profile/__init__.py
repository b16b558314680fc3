"""Profiles: the time of each launch of a call, by kernel and by source line, as tables and as a trace."""
