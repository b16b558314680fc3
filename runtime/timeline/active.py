"""The recordings in progress. This is all of profiling that an ordinary call loads or looks at."""

from typing import Any

recordings: dict[int, Any] = {}
"""By thread, the `Recording` of the call that it is profiling."""
