"""Runs `python -m zyxc` in this process, which spares a test the start of another Python."""

import io
import runpy
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from subprocess import CompletedProcess
from unittest.mock import patch


class RefusedError(Exception):
    """The command refused its input: it exited with status 2. The message is its standard error."""


def run_command(*args):
    output, errors, status = io.StringIO(), io.StringIO(), 0
    # The command takes over Ctrl-C for good, unless the handler is another than Python's own.
    handler = signal.signal(signal.SIGINT, partial(signal.default_int_handler))
    try:
        with (
            patch.object(sys, "argv", ["zyxc", *map(str, args)]),
            redirect_stdout(output),
            redirect_stderr(errors),
        ):
            runpy.run_module("zyxc", run_name="__main__")
    except SystemExit as exit:
        status = exit.code
    finally:
        signal.signal(signal.SIGINT, handler)
    return CompletedProcess(args, status, output.getvalue(), errors.getvalue())


def command(*args):
    """The result of a command that succeeds."""
    result = run_command(*args)
    if result.returncode == 2:
        raise RefusedError(result.stderr)
    assert result.returncode == 0, result.stderr
    return result
