"""Says what zyxc needs of the machine, before a module fails on some function that Windows lacks."""

import sys


def check_machine() -> None:
    if sys.platform != "linux":  # On Linux, recording must not wait for the runtime to load.
        from zyxc.runtime.host.targets import host_architecture

        host_architecture()
