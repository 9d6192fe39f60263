"""Tables of a policy's decisions: CDRs, statuses, intervals and flags."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from opticdisc.evaluation.context import Evaluation, RowMask
from opticdisc.evaluation.tables import (
    Table,
    compute_fraction_above,
    compute_mean,
    format_auc,
    format_mean,
    format_mean_percent,
    format_number,
    format_percent,
)
from opticdisc.orchestrator.screening import flags
from opticdisc.shared.decision import uncertainty_model
from opticdisc.shared.decision.uncertainty_model import GROSS_CDR_ERROR, GROSS_DISC_ERROR
from opticdisc.shared.domain.method_names import CUP_METHOD
from opticdisc.shared.results import EyeMeasurement

_LARGE_CDR = 0.6
_STATUSES = ("measured", "review", "ungradable")


def _group_rows(evaluation: Evaluation) -> dict[str, RowMask]:
    groups = evaluation.group_rows_by_set()
    if (is_large := evaluation.samples.reference_cdr >= _LARGE_CDR).any():
        groups[f"reference CDR >= {_LARGE_CDR}"] = is_large
    return groups


def _build_accuracy_table(evaluation: Evaluation) -> Table:
    metrics = evaluation.metrics
    return Table(
        f"Policy {evaluation.policy.name}: errors, with a missing result counted as wholly wrong",
        ["", "photographs", "disc overlap error", "cup overlap error", "CDR error", "CDR bias"],
        [
            [
                name,
                rows.sum(),
                format_mean_percent(metrics.disc_error[rows]),
                format_mean_percent(metrics.cup_error[rows]),
                format_mean(metrics.cdr_error[rows]),
                format_mean(metrics.cdr_bias[rows], "+.3f"),
            ]
            for name, rows in _group_rows(evaluation).items()
        ],
    )


def _build_status_table(evaluation: Evaluation) -> Table:
    metrics, status = evaluation.metrics, evaluation.decisions.status
    table_rows = []
    for name, rows in _group_rows(evaluation).items():
        measured = rows & (status == "measured")
        table_rows.append(
            [
                name,
                *(format_mean_percent(status[rows] == value) for value in _STATUSES),
                format_percent(
                    compute_fraction_above(metrics.disc_error[measured], GROSS_DISC_ERROR)
                ),
                format_percent(
                    compute_fraction_above(metrics.cdr_error[measured], GROSS_CDR_ERROR)
                ),
                format_mean_percent(metrics.covered[measured]),
                format_mean(metrics.interval_width[measured]),
            ]
        )
    limits = [f"disc error > {GROSS_DISC_ERROR:.0%}", f"CDR error > {GROSS_CDR_ERROR}"]
    header = ["", *_STATUSES, *limits, "interval covers", "mean width"]
    title = "statuses and, of the measured, errors and the 90% interval"
    return Table(f"Policy {evaluation.policy.name}: {title}", header, table_rows)


def _build_reference_cdr_table(evaluation: Evaluation) -> Table:
    errors = evaluation.metrics.cdr_bias
    reference_cdr, table_rows = evaluation.samples.reference_cdr, []
    for low, high in pairwise((0, 0.35, 0.45, 0.55, 0.65, 0.75, 1.01)):
        if len(bin_errors := errors[(low <= reference_cdr) & (reference_cdr < high)]):
            cells = format_mean(np.abs(bin_errors)), format_mean(bin_errors, "+.3f")
            table_rows.append([f"{low:.2f} to {min(high, 1):.2f}", len(bin_errors), *cells])
    header = ["", "photographs", "mean error", "bias"]
    return Table("CDR error by reference CDR", header, table_rows)


def _build_screening_table(evaluation: Evaluation, has_diagnosis: RowMask) -> Table:
    samples, decisions, limits = evaluation.samples, evaluation.decisions, evaluation.policy.flags
    has_glaucoma = np.array([bool(label.has_glaucoma) for label in samples.labels])
    estimates = (
        EyeMeasurement(status) if np.isnan(cdr) else EyeMeasurement(status, float(cdr), float(low))
        for status, cdr, low in zip(decisions.status, decisions.cdr, decisions.cdr_low, strict=True)
    )
    flag = np.array([flags.flag_eye(limits, estimate).flag for estimate in estimates])
    criteria = {
        flags.ABOVE_LIMIT: flag == flags.ABOVE_LIMIT,
        f"not {flags.BELOW_LIMIT}": flag != flags.BELOW_LIMIT,
    }
    table_rows = []
    for name, rows in evaluation.group_rows_by_set(has_diagnosis).items():
        cases, controls = rows & has_glaucoma, rows & ~has_glaucoma
        aucs = (
            format_auc(np.nan_to_num(cdrs[rows]), has_glaucoma[rows])
            for cdrs in (decisions.cdr, samples.reference_cdr)
        )
        rates = (
            f"{format_mean_percent(flagged[cases])} / {format_mean_percent(~flagged[controls])}"
            for flagged in criteria.values()
        )
        table_rows.append([name, f"{cases.sum()} / {controls.sum()}", *aucs, *rates])
    header = ["", "glaucoma / normal", "AUC", "graders' AUC", *criteria]
    title = "Glaucoma by the CDR: AUC, and sensitivity / specificity"
    return Table(f"{title} at a limit of {limits.cdr_limit:g}", header, table_rows)


def compute_errors_after_review(
    evaluation: Evaluation, fractions: Iterable[float]
) -> list[tuple[float, ...]]:
    """Return the remaining errors when each fraction goes to review, by descending risk."""
    risk = np.fmax(evaluation.decisions.disc_risk, evaluation.decisions.cup_risk)
    order = np.argsort(np.nan_to_num(risk, nan=2), kind="stable")
    disc, cdr = evaluation.metrics.disc_error[order], evaluation.metrics.cdr_error[order]
    return [
        (
            compute_mean(disc[:kept_count]),
            compute_fraction_above(disc[:kept_count], GROSS_DISC_ERROR),
            compute_mean(cdr[:kept_count]),
            compute_fraction_above(cdr[:kept_count], GROSS_CDR_ERROR),
        )
        for kept_count in (round((1 - fraction) * len(order)) for fraction in fractions)
    ]


def _build_review_table(evaluation: Evaluation) -> Table:
    fractions = (0, 0.02, 0.05, 0.1, 0.2, 0.5)
    errors = compute_errors_after_review(evaluation, fractions)
    table_rows = [
        [
            f"{fraction:.0%}",
            format_percent(disc),
            format_percent(gross_disc),
            format_number(cdr),
            format_percent(gross_cdr),
        ]
        for fraction, (disc, gross_disc, cdr, gross_cdr) in zip(fractions, errors, strict=True)
    ]
    header = ["sent to review", "disc error", "discs far off", "CDR error", "CDRs far off"]
    return Table("Errors of the rest against the share sent to review", header, table_rows)


def _build_uncertainty_table(evaluation: Evaluation) -> Table:
    """Compare the network's uncertainty with the features that the other methods add."""
    features, decisions = evaluation.samples.features, evaluation.decisions
    indices = np.array([features.methods.index(name or CUP_METHOD) for name in decisions.method])
    uncertainty = uncertainty_model.compute_uncertainty_features(features, indices)
    titles = ("the network's own doubt", "disagreement between methods", "the policy's risk")
    # One score for each of `titles`.
    disc_scores = (
        uncertainty[f"{CUP_METHOD}_doubt"],
        uncertainty["mean_disagreement"],
        decisions.disc_risk,
    )
    cup_scores = uncertainty["cup_doubt"], uncertainty["cdr_spread"], decisions.cup_risk
    disc_errors, cdr_errors = evaluation.metrics.disc_error, evaluation.metrics.cdr_error
    header, columns = [""], []
    for name, errors, limits, scores in (
        ("disc error > {:.0%}", disc_errors, (0.12, GROSS_DISC_ERROR), disc_scores),
        ("CDR error > {}", cdr_errors, (0.08, GROSS_CDR_ERROR), cup_scores),
    ):
        rows = np.isfinite(errors + decisions.cdr)
        for limit in limits:
            is_positive = errors[rows] > limit
            header.append(f"{name.format(limit)} ({is_positive.sum()})")
            columns.append([format_auc(score[rows], is_positive) for score in scores])
    table_rows = list(zip(titles, *columns, strict=True))
    return Table("How well each kind of doubt finds the errors: AUC (cases)", header, table_rows)


def build_decision_tables(evaluation: Evaluation) -> Iterator[Table]:
    samples = evaluation.samples
    if samples.has_reference_cdr.any():
        yield _build_reference_cdr_table(evaluation)
    has_diagnosis = np.array([label.has_glaucoma is not None for label in samples.labels])
    if has_diagnosis.any():
        yield _build_screening_table(evaluation, has_diagnosis)
    if samples.has_reference_disc.any():
        yield _build_review_table(evaluation)
        yield _build_uncertainty_table(evaluation)
    if (samples.has_reference_disc | samples.has_reference_cdr).any():
        yield _build_accuracy_table(evaluation)
    yield _build_status_table(evaluation)
