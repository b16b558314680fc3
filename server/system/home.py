"""Finds the folder that holds a user's cache and daemon state."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from zyxc.server.system.log import log

NO_HOME = Path(os.devnull, "zyxc")
"""The home of a user who has none, as in many containers. Nothing can be found or made there."""
_WHY_NO_HOME = "this user has no home folder: set HOME or ZYXC_HOME"

_unwritable: set[Path] = set()


def find_home() -> Path:
    if chosen := os.environ.get("ZYXC_HOME"):
        try:
            return Path(chosen).expanduser().absolute()
        except RuntimeError:
            return NO_HOME
    import platformdirs

    with suppress(RuntimeError):
        if (home := platformdirs.user_cache_path("zyxc")).is_absolute():  # Older releases leave a `~` in it.
            return home
    return NO_HOME


def require_home(home: Path) -> Path:
    if home == NO_HOME:
        raise PermissionError(errno.EACCES, _WHY_NO_HOME)
    return home


def make_folder(home: Path, name: str) -> Path:
    """Makes a folder in `home`. New folders are private, since plans hold code that their user will run."""
    require_home(home).mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / name).mkdir(mode=0o700, exist_ok=True)
    return home / name


def warn_unwritable(home: Path, error: OSError) -> None:
    """Once in a process."""
    if home not in _unwritable:
        _unwritable.add(home)
        cause = _WHY_NO_HOME if home == NO_HOME else f"{home} cannot be written: {error.strerror or error}"
        log.warning("zyxc caches no plans, since %s", cause)
