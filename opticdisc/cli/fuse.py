"""`opticdisc fuse`: repeating fusion on stored results."""

import shlex
from typing import Annotated

import typer

from opticdisc.cli.options.fusion import POLICY_HELP, DryRun, Resend
from opticdisc.cli.options.resending import propagate_changes
from opticdisc.cli.options.selection import Since, Sources, Until, build_selection
from opticdisc.cli.options.stores import RunDirectory, open_selected_store
from opticdisc.cli.output.changes import print_action_changes, print_changes
from opticdisc.cli.output.plurals import format_count
from opticdisc.local.progress import show_progress
from opticdisc.orchestrator.rerun.dry_run import preview_fusion
from opticdisc.orchestrator.rerun.fuse import apply_policy
from opticdisc.orchestrator.rerun.policy_names import (
    apply_thresholds,
    find_policy,
    format_versioned_name,
)
from opticdisc.orchestrator.screening.capacity import find_min_margin
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import bulk, outbox, policies
from opticdisc.shared.store.database import Store


def fuse(
    policy: Annotated[str, typer.Option(metavar="NAME", help=POLICY_HELP)] = "current",
    threshold: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METHOD=VALUE",
            help="A number or a band, on top of the policy. May be repeated.",
        ),
    ] = None,
    cdr_limit: Annotated[
        float | None,
        typer.Option(metavar="CDR", help="Refer at this CDR, on top of the policy."),
    ] = None,
    capacity: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help="Refer only the most urgent 20, or 5%, of patients. The rest go to review.",
        ),
    ] = None,
    since: Since = None,
    until: Until = None,
    source: Sources = None,
    dry_run: DryRun = False,
    resend: Resend = False,
    run_directory: RunDirectory = None,
) -> None:
    """Decide again from the stored results, by another policy.

    No method runs and no broker is needed. Earlier decisions are kept, and a person's is never
    replaced. With no filter, the policy also becomes the one for new photographs. If it is
    interrupted, the same command finishes the job.

    Example: opticdisc fuse --threshold asm=0.9 --since 2026-01-01 --dry-run
    """
    with open_selected_store(run_directory) as store:
        new_policy = apply_thresholds(store, find_policy(store, policy), threshold or [])
        selection = build_selection(store, since, until, source)
        is_filtered = selection != bulk.ALL_PHOTOGRAPHS
        if (cdr_limit is not None or capacity) and is_filtered:
            raise OpticDiscError("A limit holds for every patient. Leave out the filters.")
        if cdr_limit is not None:
            new_policy = new_policy.replace_cdr_limit(cdr_limit)
        if capacity:
            new_policy = _fit_to_capacity(store, new_policy, capacity)
        previous_policy = policies.get_active_policy(store)
        counts = bulk.count_decisions(store, selection)
        if is_filtered and not counts.decided:
            typer.echo("No decided photograph fits these filters, so nothing changed.")
            return
        with show_progress("Fusing", len(bulk.get_decided_id_range(store))) as on_progress:
            action_changes = None
            if dry_run:
                changes, action_changes = preview_fusion(store, new_policy, selection, on_progress)
            else:
                changes = apply_policy(store, new_policy, selection, on_progress=on_progress)

        name = format_versioned_name(new_policy)
        count_text = f"{changes.photograph_count:,} of {format_count(counts.decided, 'photograph')}"
        if changes.photograph_count:
            typer.echo(f"{'Would decide' if dry_run else 'Decided'} {count_text} again, by {name}.")
        else:
            typer.echo(f"No decision is left to make again by {name}.")
        if counts.by_person:
            typer.echo(f"Left alone: {format_count(counts.by_person, 'decision')} by a person.")
        print_changes(store, changes)
        if action_changes:
            print_action_changes(action_changes)
        if dry_run:
            _warn_of_withdrawals(store)
            typer.echo("\nThis was a dry run, and nothing changed.")
            return
        active_name = format_versioned_name(policies.get_active_policy(store))
        typer.echo(f"\nNew photographs are decided by {active_name}.")
        if not is_filtered and new_policy.flags != previous_policy.flags:
            typer.echo(
                "The limits in [flags] have changed, and the referral list follows them. See it in "
                "patients.csv or on the page. --dry-run shows such a change beforehand."
            )
        earlier_policies = [] if is_filtered or previous_policy == new_policy else [previous_policy]
        earlier_policies += [policies.get_policy(store, id_) for id_ in changes.old_policy_counts]
        dates = {"--since": since, "--until": until}
        options = [f"{option}={date:%Y-%m-%d}" for option, date in dates.items() if date]
        options += [f"--source={name}" for name in source or ()]
        options += [f"--run={run_directory}"] if run_directory else []
        _print_undo_command(
            list(dict.fromkeys(map(format_versioned_name, earlier_policies))), options
        )
        propagate_changes(store, run_directory, resend)


def _fit_to_capacity(store: Store, policy: Policy, capacity: str) -> Policy:
    _, action_changes = preview_fusion(store, policy)
    if not action_changes.patients:
        raise OpticDiscError(
            "The store knows no patient. Give --manifest or --name-pattern to `run`."
        )
    margin = find_min_margin(action_changes.referral_margins, capacity)
    typer.echo(
        f"A margin of {margin:g} beyond every limit keeps the referrals within {capacity}. "
        "A patient with a weaker sign is listed for review."
    )
    return policy.replace_min_margin(margin)


def _print_undo_command(policy_names: list[str], options: list[str]) -> None:
    commands = [
        shlex.join(["opticdisc", "fuse", "--policy", name, *options]) for name in policy_names
    ]
    if len(commands) == 1:
        typer.echo(f"To take this back: {commands[0]}")
    elif commands:
        typer.echo(
            f"Several policies were in use ({', '.join(policy_names)}). To take this back, apply "
            "each again with the filters that it had, the one with no filter first."
        )


def _warn_of_withdrawals(store: Store) -> None:
    if outbox.count_deliveries(store):
        typer.echo(
            "\nA result that stops being `measured` would be withdrawn from the PACS at once. "
            "Other changes are counted, and sent only with --resend."
        )
