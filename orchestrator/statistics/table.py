"""The columns and rows of `opticdisc stats`."""

from dataclasses import fields
from typing import Any

from opticdisc.orchestrator.statistics.graders import GraderStatistics
from opticdisc.orchestrator.statistics.programme import GroupStatistics, ProgrammeStatistics
from opticdisc.orchestrator.statistics.rates import Rate
from opticdisc.shared.domain.measures import RATIO_DIGITS

type _Records = dict[str, GraderStatistics] | dict[str, GroupStatistics]


def get_records(statistics: ProgrammeStatistics, grouping: str) -> _Records:
    return statistics.graders if grouping == "grader" else statistics.groups[grouping]


def list_columns(grouping: str) -> list[str]:
    """Each rate is followed by the bounds of its interval."""
    columns = [grouping]
    for field in fields(GraderStatistics if grouping == "grader" else GroupStatistics):
        suffixes = ("", "_low", "_high") if field.type is Rate else ("",)
        columns += [field.name + suffix for suffix in suffixes]
    return columns if grouping == "grader" else [*columns, "drift"]


def list_rows(statistics: ProgrammeStatistics, grouping: str) -> list[dict[str, Any]]:
    rows = []
    for key, record in get_records(statistics, grouping).items():
        cells: list[Any] = [key]
        for value in vars(record).values():
            numbers = (value.value, *value.interval) if isinstance(value, Rate) else (value,)
            cells += [number and round(number, RATIO_DIGITS) for number in numbers]
        if grouping != "grader":
            drifts = (x for x in statistics.drifts if (x.source, x.name) == (grouping, key))
            cells.append(" ".join(x.measure for x in drifts))
        rows.append(dict(zip(list_columns(grouping), cells, strict=True)))
    return rows
