"""Imports egglog, for a user who has no home folder too.

egglog imports Black, which looks for its cache at once, and raises if there is no home. Black never runs here.
"""

import os
from pathlib import Path

_CACHE = "XDG_CACHE_HOME"

try:
    _needs_cache = not Path.home().is_absolute()
except RuntimeError:
    _needs_cache = True

if _is_lent := _needs_cache and not os.environ.get(_CACHE):
    os.environ[_CACHE] = os.devnull
try:
    from egglog import bindings as bindings
finally:
    if _is_lent:
        del os.environ[_CACHE]
