"""Printing the changes that result from repeating fusion."""

from collections import Counter
from collections.abc import Iterator, Sequence

import typer

from opticdisc.cli.output.cells import format_table
from opticdisc.cli.output.plurals import format_count
from opticdisc.cli.output.records import format_change, print_table
from opticdisc.orchestrator.rerun.changes import CDR_DELTA_BIN_EDGES, DecisionChanges
from opticdisc.orchestrator.rerun.dry_run import ActionChanges
from opticdisc.orchestrator.screening.actions import ACTIONS, REFER
from opticdisc.orchestrator.screening.flags import FLAGS
from opticdisc.shared.store import files
from opticdisc.shared.store.database import Store


def print_changes(store: Store, changes: DecisionChanges) -> None:
    if changes.photograph_count:
        typer.echo("\n" + "\n".join(_format_changes(store, changes)))


def print_action_changes(changes: ActionChanges) -> None:
    _print_transition_counts("flag", "eye", FLAGS, changes.eyes)
    if not changes.patients:
        return
    _print_transition_counts("action", "patient", ACTIONS, changes.patients)
    retained_count = changes.patients[REFER, REFER]
    count_before = sum(changes.patients[REFER, action] for action in ACTIONS)
    count_after = sum(changes.patients[action, REFER] for action in ACTIONS)
    typer.echo(
        f"Referral list: {format_count(count_before, 'patient')} before and {count_after:,} "
        f"after ({count_before - retained_count:,} off it, {count_after - retained_count:,} new)"
    )
    rows = [
        (
            new_row.patient_id,
            str(new_row.date or "undated"),
            format_change(old_action, new_row.action),
            new_row.reason,
        )
        for old_action, new_row in changes.referrals
    ]
    changed_count = count_before + count_after - 2 * retained_count
    print_table(("patient", "date", "action", "reason"), rows, changed_count)


def _print_transition_counts(
    attribute: str, noun: str, categories: Sequence[str], transitions: Counter[tuple[str, str]]
) -> None:
    changed_count = sum(count for (old, new), count in transitions.items() if old != new)
    total_text = format_count(transitions.total(), noun)
    typer.echo(f"\n{attribute.capitalize()} changes: {changed_count:,} of {total_text}")
    counts = [
        (
            category,
            f"{sum(transitions[category, other] for other in categories):,}",
            f"{sum(transitions[other, category] for other in categories):,}",
        )
        for category in categories
    ]
    print_table((attribute, "before", "after"), counts)


def _format_changes(store: Store, changes: DecisionChanges) -> Iterator[str]:
    def format_heading(attribute: str, counts: Counter) -> str:
        fraction = counts.total() / changes.photograph_count
        return f"{attribute} changes: {counts.total():,} ({fraction:.1%})"

    for attribute, transitions in (
        ("Method", changes.method_transitions),
        ("Status", changes.status_transitions),
    ):
        yield format_heading(attribute, transitions)
        for pair, count in sorted(transitions.items(), key=lambda item: (-item[1], item[0])):
            yield f"{count:>11,}  {format_change(*pair)}"
    intervals = format_heading("Interval", Counter(resized=changes.resized_interval_count))
    if changes.resized_interval_count:
        old, new = (
            total / changes.resized_interval_count
            for total in (changes.old_width_sum, changes.new_width_sum)
        )
        intervals += f", from {old:.3f} to {new:.3f} wide on average"
    yield intervals
    moves = changes.cdr_delta_histogram
    if not moves:
        yield format_heading("CDR", moves)
        return
    mean = changes.cdr_delta_sum / moves.total()
    yield f"{format_heading('CDR', moves)}, by {mean:+.3f} on average"
    yield f"{'down':>11}{'up':>9}"
    for lower_limit, limit in zip((0, *CDR_DELTA_BIN_EDGES), CDR_DELTA_BIN_EDGES, strict=False):
        size = (
            f"over {lower_limit}"
            if limit == CDR_DELTA_BIN_EDGES[-1]
            else f"{lower_limit} to {limit}"
        )
        yield f"{moves[limit, False]:>11,}{moves[limit, True]:>9,}  by {size}"
    yield "Largest changes (see `opticdisc explain ID`):"
    largest = [
        (
            f"id:{change.photograph_id}",
            f"{change.cdr[0]:.3f} -> {change.cdr[1]:.3f}",
            format_change(*change.method),
            format_change(*change.status),
            files.get_first_path(store, change.photograph_id),
        )
        for change in changes.largest_changes
    ]
    yield from format_table([("ID", "CDR", "method", "status", "file"), *largest])
