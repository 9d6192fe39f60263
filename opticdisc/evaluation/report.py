"""The evaluation report: its tables, warnings and files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opticdisc.evaluation.attribute_tables import build_attribute_tables
from opticdisc.evaluation.context import Evaluation
from opticdisc.evaluation.contour_tables import build_contour_tables
from opticdisc.evaluation.decision_tables import build_decision_tables
from opticdisc.evaluation.measure_tables import MeasureValues, build_measure_tables
from opticdisc.evaluation.photographs_csv import write_photographs_csv
from opticdisc.evaluation.plots import write_plots
from opticdisc.evaluation.repeatability import build_repeatability_tables
from opticdisc.evaluation.summary_tables import build_summary_tables
from opticdisc.evaluation.systems import EvaluatedSystem, score_own_system


@dataclass(frozen=True)
class Report:
    # Markdown. It begins with the warnings.
    text: str
    warnings: Sequence[str]


def _list_warnings(
    evaluation: Evaluation, baselines: Sequence[EvaluatedSystem], in_tuning_set: Sequence[bool]
) -> Iterator[str]:
    if count := sum(in_tuning_set):
        yield (
            f"`tune` learned the policy {evaluation.policy.name} from {count} of these "
            f"{len(in_tuning_set)} photographs, so the figures are too good. Score another split."
        )
    for baseline in baselines:
        if errors := [message for message in baseline.error_messages if message]:
            yield (
                f"{baseline.name} has no result for {len(errors)} of {len(evaluation.samples)} "
                f"photographs, which count as wholly wrong. The first cause: {errors[0]}."
            )


def write_report(
    evaluation: Evaluation,
    baselines: Sequence[EvaluatedSystem],
    in_tuning_set: Sequence[bool],
    output_directory: Path,
) -> Report:
    systems = [score_own_system(evaluation), *baselines]
    measure_values = MeasureValues.from_evaluation(evaluation)
    tables = (
        *build_summary_tables(evaluation, systems),
        *build_contour_tables(evaluation),
        *build_decision_tables(evaluation),
        *build_repeatability_tables(evaluation),
        *build_attribute_tables(evaluation),
        *build_measure_tables(evaluation, measure_values),
    )
    warnings = list(_list_warnings(evaluation, baselines, in_tuning_set))
    text = "\n".join([*(f"**Warning:** {warning}\n" for warning in warnings), *map(str, tables)])
    (output_directory / "tables.md").write_text(text, "utf-8")
    write_photographs_csv(
        evaluation, systems, measure_values, in_tuning_set, output_directory / "photographs.csv"
    )
    write_plots(evaluation, output_directory)
    return Report(text, warnings)
