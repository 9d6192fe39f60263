"""The headline metrics, each with its 95% interval."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from opticdisc.evaluation.context import Evaluation, RowMask
from opticdisc.evaluation.estimates import estimate_icc, estimate_mean
from opticdisc.evaluation.segmentation_metrics import compute_dice
from opticdisc.evaluation.systems import EvaluatedSystem
from opticdisc.evaluation.tables import Table
from opticdisc.shared.decision.uncertainty_model import Floats

# (title, per-photograph values, format spec of their mean)
_MEANS: tuple[tuple[str, Callable[[EvaluatedSystem], Floats], str], ...] = (
    ("disc Dice", lambda system: compute_dice(system.get_metric("disc_error")), ".3f"),
    ("disc overlap error", lambda system: system.get_metric("disc_error"), ".1%"),
    ("cup Dice", lambda system: compute_dice(system.get_metric("cup_error")), ".3f"),
    ("cup overlap error", lambda system: system.get_metric("cup_error"), ".1%"),
    ("CDR error", lambda system: np.abs(system.get_metric("cdr_error")), ".3f"),
    ("CDR bias", lambda system: system.get_metric("cdr_error"), "+.3f"),
)


def _build_summary_table(
    evaluation: Evaluation, systems: Sequence[EvaluatedSystem], name: str, rows: RowMask
) -> Table:
    patients = evaluation.patient_indices[rows]
    reference_cdr = evaluation.samples.reference_cdr[rows]
    table_rows: list[list[object]] = []
    for title, get_values, format_spec in _MEANS:
        own, *others = columns = [get_values(system)[rows] for system in systems]
        if np.isfinite(own).any():
            cells = [f"{estimate_mean(values, patients):{format_spec}}" for values in columns]
            signed_spec = "+" + format_spec.lstrip("+")
            cells += [f"{estimate_mean(own - other, patients):{signed_spec}}" for other in others]
            table_rows.append([title, *cells])
    blanks = [""] * (len(systems) - 1)
    if np.isfinite(reference_cdr).any():
        cdrs = (reference_cdr + system.get_metric("cdr_error")[rows] for system in systems)
        cells = [f"{estimate_icc(cdr, reference_cdr, patients):.3f}" for cdr in cdrs]
        table_rows.append(["CDR ICC", *cells, *blanks])
    missing_counts = (np.count_nonzero(np.array(system.error_messages)[rows]) for system in systems)
    table_rows.append(["no result (counts as wholly wrong)", *missing_counts, *blanks])
    names = [system.name for system in systems]
    return Table(
        f"Summary of {name}: {rows.sum()} photographs, with 95% intervals",
        ["", *names, *(f"{names[0]} less {other}" for other in names[1:])],
        table_rows,
    )


def build_summary_tables(
    evaluation: Evaluation, systems: Sequence[EvaluatedSystem]
) -> Iterator[Table]:
    """`systems[0]` is opticdisc."""
    has_reference = evaluation.samples.has_reference_disc | evaluation.samples.has_reference_cdr
    for name, rows in evaluation.group_rows_by_set(has_reference).items():
        yield _build_summary_table(evaluation, systems, name, rows)
