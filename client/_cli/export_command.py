"""`zyxc export`."""

from pathlib import Path
from typing import Annotated

import typer

from zyxc._api.load import open_saved
from zyxc._cli.output_folder import file_start, write_folder
from zyxc._cli.terminal import show


def export_command(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan that was saved with its weights.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FOLDER", help="Where the files go.")],
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="Begins the names of the files and functions.")
    ] = "model",
) -> None:
    """Write a plan as an object file, a C header, its weights and an example."""
    from zyxc._export.folder import EXAMPLE, exported_files  # Here, so that no other command waits for it.

    program = open_saved(plan, None, to_run=False)
    files = exported_files(program._plan, program._attachment, name)
    [example] = files[EXAMPLE]
    # An example is there to be edited.
    if file_start(output / EXAMPLE, len(example) + 1) not in (b"", example):
        del files[EXAMPLE]
    write_folder(output, files, common_names=files)
    for file, parts in files.items():
        show(f"{output / file}  {sum(map(len, parts)):,} bytes")
    if EXAMPLE not in files:
        show(f"{output / EXAMPLE}  kept, since it differs from this export's example")
