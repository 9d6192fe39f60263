"""The options of the commands that work on labelled sets."""

from pathlib import Path
from typing import Annotated

import typer

SetDirectories = Annotated[
    list[Path],
    typer.Argument(metavar="SET...", help="Folders with images/, masks/ and labels.csv."),
]

Split = Annotated[str, typer.Option(metavar="NAME", help="A split in labels.csv, or all.")]

PolicyName = Annotated[str, typer.Option(metavar="NAME", help="default, paper or a TOML file.")]
