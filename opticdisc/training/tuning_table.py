"""What `tune` prints: the metrics before and after tuning, and the changes to the policy."""

from collections.abc import Iterator

import numpy as np

from opticdisc.evaluation.policy_metrics import PolicyMetrics
from opticdisc.evaluation.tables import Table, format_mean, format_mean_percent
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.decision.uncertainty_model import GROSS_CDR_ERROR, GROSS_DISC_ERROR
from opticdisc.training.tuning import FOLD_COUNT, TuningResult


def _format_column(metrics: PolicyMetrics) -> dict[str, str]:
    is_gross_error = metrics.disc_error > GROSS_DISC_ERROR
    is_gross_error |= metrics.cdr_error > GROSS_CDR_ERROR
    return {
        "disc overlap error": format_mean_percent(metrics.disc_error),
        "disc area bias": format_mean_percent(metrics.disc_bias, "+"),
        "cup overlap error": format_mean_percent(metrics.cup_error),
        "CDR error": format_mean(metrics.cdr_error),
        "CDR bias": format_mean(metrics.cdr_bias, "+.3f"),
        "interval covers": format_mean_percent(metrics.covered),
        "interval's width": format_mean(metrics.interval_width),
        "mean doubt": format_mean_percent(metrics.error_probability),
        "far off": format_mean_percent(is_gross_error[np.isfinite(metrics.error_probability)]),
        "measured": format_mean_percent(metrics.measured),
    }


def build_tuning_table(result: TuningResult) -> Table:
    columns = list(map(_format_column, (result.before, result.in_sample, result.cross_validated)))
    rows = [[title, *(column[title] for column in columns)] for title in columns[0]]
    cross_validated = f"expected on new ones ({FOLD_COUNT}-fold cross-validated)"
    return Table(
        f"Against your graders, on {len(result.before.measured)} photographs",
        ["", "before", "the policy written", cross_validated],
        [row for row in rows if set(row[1:]) != {"-"}],
    )


def describe_changes(base: Policy, tuned: Policy) -> Iterator[str]:
    old, new = base.habit, tuned.habit
    unchanged = "unchanged, for lack of labels or of a gain in cross-validation"
    if (old.disc_scale, old.disc_widening) == (new.disc_scale, new.disc_widening):
        yield f"The disc's size is {unchanged}."
    else:
        scales = ", ".join(f"{name} {new.get_disc_scale(name):.3f}" for name in tuned.order)
        yield f"Their disc's height over ours: {scales}"
    if (old.cup_slope, old.cup_intercept) == (new.cup_slope, new.cup_intercept):
        yield f"The CDR's line is {unchanged}."
    else:
        yield f"Their CDR: {new.cup_slope:.3f} x the consensus {new.cup_intercept:+.3f}"
        yield (
            f"The limit for flags moves with it, from {base.flags.cdr_limit:.3f} to "
            f"{tuned.flags.cdr_limit:.3f}, so that this line changes no flag."
        )
    for method in base.order:
        if (before := base.thresholds[method]) != (after := tuned.thresholds[method]):
            yield (
                f"Threshold of {method}: {before} -> {after}. "
                "An eye that gets another method's disc gets another CDR, so its flag can change."
            )
