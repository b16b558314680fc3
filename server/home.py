"""Finds the folder that holds a user's cache and daemon state."""

import os
from pathlib import Path

from zyxc.server.log import log

_unwritable: set[Path] = set()


def find_home() -> Path:
    if chosen := os.environ.get("ZYXC_HOME"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("zyxc")


def make_folder(home: Path, name: str) -> Path:
    """Makes a folder in `home`. New folders are private, since plans hold code that their user will run."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / name).mkdir(mode=0o700, exist_ok=True)
    return home / name


def warn_unwritable(home: Path, error: OSError) -> None:
    """Once in a process."""
    if home not in _unwritable:
        _unwritable.add(home)
        log.warning("zyxc caches no plans, since %s cannot be written: %s", home, error.strerror or error)
