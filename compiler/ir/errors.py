"""The errors that zyxc raises. Those for bad input are also the built-in that NumPy would raise."""

from typing import Self


class Error(Exception):
    """The base of every error that zyxc raises."""

    def at(self, place: str) -> Self:
        """The same error, with the place where it happened in front of its message."""
        return type(self)(f"{place}: {self}")


class BadInputError(Error):
    """The fault lies in what the user gave. The command line exits with status 2."""


class BadValueError(BadInputError, ValueError):
    """A graph, shape, option or file is not valid."""


class BadTypeError(BadInputError, TypeError):
    """An argument has a type or dtype that the op does not take."""


class BadIndexError(BadInputError, IndexError):
    """An index lies outside its axis."""


class BadAxisError(BadValueError, BadIndexError):
    """An axis lies outside an array's rank. NumPy's AxisError has the same two bases."""


class BadNumberError(BadValueError, OverflowError):
    """A Python number does not fit the dtype that it must take."""


class TooLargeError(BadValueError):
    """A graph or a request is past a stated limit."""


class DeviceError(Error, RuntimeError):
    """This machine cannot run the plan."""


class OutOfMemoryError(Error, MemoryError):
    """This machine has too little memory for the plan or its data."""


class ServiceError(Error, RuntimeError):
    """The server could not be reached, or could not finish a valid job."""


class MissingExtraError(Error, ImportError):
    """A part of zyxc needs a package that only one of its extras installs."""
