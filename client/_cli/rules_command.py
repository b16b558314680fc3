"""`zyxc rules`."""

import json
from typing import Annotated

import typer

import zyxc.rules as rules
from zyxc._cli.terminal import show_table


def rules_command(
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
) -> None:
    """List the rules of the search, each with its tag and identity."""
    rows = [(rule.name, rule.tag, rule.identity) for rule in rules.library()]
    if as_json:
        print(
            json.dumps([dict(zip(("name", "tag", "identity"), row, strict=True)) for row in rows], indent=2)
        )
    else:
        show_table(("Rule", "Tag", "Identity"), rows)
