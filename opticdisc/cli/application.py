"""The Typer application, which imports each subcommand on demand."""

import importlib
import signal
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

import opticdisc
from opticdisc.cli import COMMAND_SUMMARIES


class _StrictCommand(TyperCommand):
    """Rejects a repeated single-value option, of which Typer would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if (
                count > 1
                and isinstance(option, TyperOption)
                and not (option.multiple or option.is_flag or option.count)
            ):
                ctx.fail(f"{option.opts[0]} is given {count} times, but takes only one value.")
        return super().parse_args(ctx, args)


@cache
def _load_command(name: str) -> Any:
    identifier = name.replace("-", "_")
    command = getattr(importlib.import_module(f"opticdisc.cli.{identifier}"), identifier)
    app = typer.Typer(rich_markup_mode=None)
    if isinstance(command, typer.Typer):
        for subcommand in command.registered_commands:
            subcommand.cls = _StrictCommand
        app.add_typer(command)
    else:
        app.command(cls=_StrictCommand)(command)
    return typer.main.get_group(app).commands[name]


class _LazyCommands(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        if name not in COMMAND_SUMMARIES:
            raise KeyError(name)
        return _load_command(name)

    def __iter__(self) -> Iterator[str]:
        return iter(COMMAND_SUMMARIES)

    def __len__(self) -> int:
        return len(COMMAND_SUMMARIES)


class _LazyGroup(TyperGroup):
    def __init__(self, **options: Any) -> None:
        options["commands"] = _LazyCommands()
        super().__init__(**options)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        stubs = [TyperCommand(name, help=summary) for name, summary in COMMAND_SUMMARIES.items()]
        TyperGroup(commands=stubs).format_commands(ctx, formatter)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"opticdisc {opticdisc.__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Typer calls this once the subcommand is imported. Ctrl-C must run its clean-up."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def create_app() -> typer.Typer:
    return typer.Typer(
        cls=_LazyGroup,
        callback=_declare_global_options,
        help="Optic disc outlines and cup-to-disc ratios from fundus photographs. "
        "A research tool, not a medical device.",
        epilog="Example: opticdisc run photographs/ --out results/",
        no_args_is_help=True,
        add_completion=False,
        # A traceback with locals would show patients' names.
        pretty_exceptions_enable=False,
        # Importing Rich would double the time of `--help`.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
