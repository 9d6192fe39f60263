"""`opticdisc policy`: showing and listing policies."""

from typing import Annotated

import typer

from opticdisc.cli.options.fusion import POLICY_HELP
from opticdisc.cli.options.stores import RunDirectory, open_selected_store
from opticdisc.cli.output.cells import format_table, format_timestamp
from opticdisc.orchestrator.rerun.policy_names import (
    find_policy,
    format_versioned_name,
    needs_store,
)
from opticdisc.shared.decision.policy import load_policy
from opticdisc.shared.settings import load_settings
from opticdisc.shared.store.database import StoreError
from opticdisc.shared.store.policies import count_decisions, list_stored_policies

policy = typer.Typer(
    name="policy",
    help="Show policies: the shipped ones, and those that a store has used.",
    epilog="Example: opticdisc policy show default > clinic.toml",
    no_args_is_help=True,
)


@policy.command("show")
def show_policy(
    name: Annotated[str, typer.Argument(metavar="NAME", help=POLICY_HELP)] = "current",
    run_directory: RunDirectory = None,
) -> None:
    """Print a policy as TOML, to read or to start your own from.

    Example: opticdisc policy show default > clinic.toml
    """
    if not needs_store(name):
        selected_policy = load_policy(name, load_settings().models_dir)
    else:
        try:
            with open_selected_store(run_directory) as store:
                selected_policy = find_policy(store, name)
        except StoreError as error:
            raise StoreError(f"{name!r} is not default, paper or a file. {error}") from None
    typer.echo(selected_policy.to_toml(), nl=False)


@policy.command("list")
def list_policies(run_directory: RunDirectory = None) -> None:
    """List the policies that the store has used. `fuse --policy` takes these names.

    Example: opticdisc policy list
    """
    with open_selected_store(run_directory) as store:
        entries, counts = list_stored_policies(store), count_decisions(store)
    rows = [("policy", "first used", "photographs", "thresholds, in order", "")]
    for entry in entries:
        order = ", ".join(f"{name}={entry.policy.thresholds[name]}" for name in entry.policy.order)
        cells = (format_timestamp(entry.first_used_at), f"{counts.get(entry.id, 0):,}", order)
        rows.append(
            (format_versioned_name(entry.policy), *cells, "current" if entry.is_current else "")
        )
    typer.echo("\n".join(format_table(rows)) if entries else "The store has used no policy yet.")
