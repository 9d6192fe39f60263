"""The options of the commands that repeat fusion."""

from typing import Annotated

import typer

POLICY_HELP = "default, paper, a TOML file, or a name from `opticdisc policy list`."


DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be done; change nothing.")]

Resend = Annotated[
    bool, typer.Option("--resend", help="Also replace changed results that a PACS already holds.")
]
