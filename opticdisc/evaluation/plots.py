"""The evaluation's plots."""

from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opticdisc.evaluation.context import Evaluation
from opticdisc.evaluation.decision_tables import compute_errors_after_review
from opticdisc.evaluation.tables import compute_mean
from opticdisc.shared.decision.policy import BANDS
from opticdisc.shared.domain.method_names import METHODS

_MARKERS = "os^Dv<>"


def _plot_errors_by_band(evaluation: Evaluation, axes: Axes) -> None:
    for method, marker in zip(METHODS, _MARKERS, strict=False):
        errors = [
            100 * compute_mean(band_errors) for band_errors in evaluation.get_errors_by_band(method)
        ]
        axes.plot(BANDS, errors, marker=marker, label=method)
    axes.set(xlabel="confidence band", ylabel="mean overlap error of the disc (%)", ylim=(0, None))


def _plot_bland_altman(evaluation: Evaluation, axes: Axes) -> None:
    cdr, reference_cdr = evaluation.decisions.cdr, evaluation.samples.reference_cdr
    differences, means = cdr - reference_cdr, (cdr + reference_cdr) / 2
    sets = evaluation.group_rows_by_set(evaluation.samples.has_reference_cdr)
    for (name, rows), marker in zip(sets.items(), cycle(_MARKERS)):
        if name != "all":
            axes.scatter(means[rows], differences[rows], 14, marker=marker, alpha=0.7, label=name)
    bias = compute_mean(differences)
    half_width = 1.96 * np.sqrt(compute_mean((differences - bias) ** 2))
    axes.axhline(bias, color="black", label=f"bias {bias:+.3f} ± {half_width:.3f}")
    for limit in (bias - half_width, bias + half_width):
        axes.axhline(limit, color="black", linestyle="--", linewidth=0.8)
    axes.set(xlabel="mean of our CDR and the graders'", ylabel="our CDR less the graders'")


def _plot_errors_after_review(evaluation: Evaluation, axes: Axes) -> None:
    fractions = np.linspace(0, 0.5, 51)
    errors = compute_errors_after_review(evaluation, fractions)
    disc, gross_disc, cdr, gross_cdr = 100 * np.transpose(errors)
    axes.plot(100 * fractions, disc, label="mean disc overlap error (%)")
    axes.plot(100 * fractions, cdr, "-.", label="mean CDR error (hundredths)")
    axes.plot(100 * fractions, gross_disc, "--", label="discs far off (%)")
    axes.plot(100 * fractions, gross_cdr, ":", label="CDRs far off (%)")
    axes.set(xlabel="sent to review, most doubtful first (%)", ylabel="error of the rest")
    # Leave space for the legend.
    axes.set_ylim(0, 1.4 * axes.get_ylim()[1])


def write_plots(evaluation: Evaluation, output_directory: Path) -> None:
    plots = {}
    if evaluation.samples.has_reference_disc.any():
        plots["error-by-band"] = _plot_errors_by_band
        plots["error-by-review"] = _plot_errors_after_review
    if evaluation.samples.has_reference_cdr.any():
        plots["bland-altman"] = _plot_bland_altman
    for name, draw_plot in plots.items():
        with style.context(["tableau-colorblind10", {"text.parse_math": False}]):
            figure = Figure(figsize=(6, 4), layout="constrained")
            draw_plot(evaluation, axes := figure.subplots())
            axes.legend(edgecolor="none", framealpha=1)
            axes.spines[["top", "right"]].set_visible(False)
            figure.savefig(output_directory / f"{name}.png", dpi=110)
