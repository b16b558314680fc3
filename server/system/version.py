"""The version of this installation of zyxc."""

from importlib.metadata import version

__version__ = version("zyxc")
