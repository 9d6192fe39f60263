"""Formats the measurements as Markdown tables."""

from dataclasses import dataclass

from benchmarks.meter import Cost
from benchmarks.speed.stages import BASELINE, DECODING

_PARALLEL_INTERFACES = {"run-one-core": "run", "api": "api-every-core"}


@dataclass(kw_only=True)
class Series:
    """One interface on one input, at increasing counts of photographs."""

    interface: str
    source: str
    costs: dict[int, Cost]

    def compute_marginal(self, get_value):
        """Return the cost of one more photograph, from the two largest counts: start-up cancels."""
        if len(self.costs) < 2:
            return None
        lower_count, upper_count = sorted(self.costs)[-2:]
        return (get_value(self.costs[upper_count]) - get_value(self.costs[lower_count])) / (
            upper_count - lower_count
        )

    @property
    def cpu_s(self):
        return self.compute_marginal(lambda cost: cost.total_cpu_s)

    @property
    def wall_s(self):
        return self.compute_marginal(lambda cost: cost.wall_s)


def format_table(title, header, rows):
    if not rows:
        return ""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join([f"### {title}", "", *(f"| {' | '.join(line)} |" for line in lines), ""])


def format_stages(cpu_s, sizes_bytes):
    """`spent_s` has each stage's seconds per photograph for each input."""
    if not cpu_s:
        return ""
    columns = list(cpu_s.values())
    totals_s = [sum(column.values()) - column[BASELINE] - column[DECODING] for column in columns]
    rows = [
        ["file size, KB", *(f"{sizes_bytes[name] / 1000:,.0f}" for name in cpu_s)],
        *([stage, *(_format_ms(column[stage]) for column in columns)] for stage in columns[0]),
        ["**all stages**", *map(_format_ms, totals_s)],
        [
            "times the floor",
            *map(_format_ratio, totals_s, (column[BASELINE] for column in columns), strict=False),
        ],
    ]
    return format_table("Stages: CPU ms per photograph", ["stage", *cpu_s], rows)


def format_marginal_costs(all_series):
    run_cpu_s = {series.source: series.cpu_s for series in all_series if series.interface == "run"}
    rows = [
        [
            series.source,
            series.interface,
            _format_ms(series.cpu_s),
            _format_ratio(series.cpu_s, run_cpu_s.get(series.source)),
            _format_ms(series.wall_s),
            _format_components(series),
        ]
        for series in all_series
        if len(series.costs) > 1
    ]
    header = ["input", "interface", "CPU ms", "times `run`", "wall ms", "CPU ms by process"]
    return format_table("Each further photograph", header, rows)


def format_total_costs(all_series):
    counts = sorted({count for series in all_series for count in series.costs})

    def format_cell(cost):
        return f"{cost.wall_s:.2f} s, {cost.peak_bytes / 1e6:.0f} MB" if cost else ""

    rows = [
        [
            series.source,
            series.interface,
            *(format_cell(series.costs.get(count)) for count in counts),
        ]
        for series in all_series
    ]
    header = ["input", "interface", *(f"{count:,}" for count in counts)]
    return format_table(
        "Whole jobs: wall time and peak memory, by count of photographs", header, rows
    )


def compute_speed_up_rows(all_series):
    wall_s = {(series.source, series.interface): series.wall_s for series in all_series}
    return [
        [f"`{parallel}` against `{serial}`, {source}", f"{ratio} times as fast"]
        for (source, serial), serial_s in wall_s.items()
        if (parallel := _PARALLEL_INTERFACES.get(serial))
        if (ratio := _format_ratio(serial_s, wall_s.get((source, parallel))))
    ]


def _format_components(series):
    names = next(iter(series.costs.values())).cpu_s
    cpu_s = {
        name: series.compute_marginal(lambda cost, name=name: cost.cpu_s[name]) for name in names
    }
    components = (
        f"{name} {_format_ms(cpu_s[name])}" for name in sorted(names, key=cpu_s.get)[::-1]
    )
    return ", ".join(components) if len(names) > 1 else ""


def _format_ms(seconds):
    return f"{1000 * seconds:,.1f}"


def _format_ratio(numerator, denominator):
    return f"{numerator / denominator:.2f}" if numerator and denominator else ""
