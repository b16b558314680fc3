"""`zyxc serve`."""

from typing import Annotated

import typer

from zyxc._cli.terminal import tell
from zyxc.server.home import find_home
from zyxc.server.log import configure_log

DEFAULT_PORT = 8750


def serve_command(
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="A loopback address.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option("--port", metavar="PORT", min=0, max=65535, help="0 takes any that is free.")
    ] = DEFAULT_PORT,
) -> None:
    """Run the server in the foreground, until SIGTERM or Ctrl-C."""
    from zyxc.server.serve import serve

    configure_log("info")
    serve(find_home(), host, port, lambda url: tell(f"Serving on {url}"))
