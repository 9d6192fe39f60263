"""`opticdisc stats`, its page, and drift."""

import csv
import re
import threading
from datetime import date, timedelta

import numpy as np
import pytest
from scipy.stats import binomtest

from opticdisc.orchestrator.service import metrics
from opticdisc.orchestrator.statistics import cache
from opticdisc.orchestrator.statistics.drift import find_drifts
from opticdisc.orchestrator.statistics.graders import summarise_graders
from opticdisc.orchestrator.statistics.rates import Rate
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import statistics
from opticdisc.shared.store.statistics import GradingRow, PhotographRow
from tests.helpers import factories, review

FIRST_DAY = date(2025, 1, 1)
NORMAL, BLURRED, LARGER_CDR = (0.75, 0.5), (0.45, 0.5), (0.75, 0.7)


def make_rows(*periods, camera="A", first_day=FIRST_DAY):
    """Each period is a count of photographs, two a visit, and their mean quality and CDR."""
    generator = np.random.default_rng(0)
    means = [mean for count, mean in periods for _ in range(count)]
    defaults = dict.fromkeys(PhotographRow._fields) | {"camera": camera, "photographer": "Ngozi"}
    return [
        PhotographRow(**defaults)._replace(
            patient_id=f"{camera}{index // 2}",
            day=first_day + timedelta(days=index // 10),
            quality=quality,
            cdr=cdr,
        )
        for index, (quality, cdr) in enumerate(generator.normal(means, 0.12).tolist())
    ]


def list_camera_drifts(rows):
    return [(x.name, x.measure) for x in find_drifts(rows) if x.source == "camera"]


@pytest.mark.parametrize("counts", [(0, 1), (0, 20), (3, 20), (20, 20), (400, 1000)])
def test_interval_is_wilsons(counts):
    expected = binomtest(*counts).proportion_ci(method="wilson")
    assert Rate(*counts).interval == pytest.approx(tuple(expected), abs=1e-6)


@pytest.mark.parametrize(
    ("periods", "expected"),
    [
        ([(200, NORMAL), (30, BLURRED)], [("A", "quality")]),
        ([(200, NORMAL), (400, BLURRED)], [("A", "quality")]),
        ([(200, NORMAL), (50, LARGER_CDR)], [("A", "cdr")]),
        ([(200, LARGER_CDR), (50, NORMAL)], [("A", "cdr")]),
        ([(200, NORMAL), (100, BLURRED), (40, NORMAL)], []),
        ([(200, BLURRED), (50, NORMAL)], []),
        ([(10, NORMAL), (30, BLURRED)], []),
    ],
)
def test_drift_is_a_lasting_change_from_the_cameras_own_past(periods, expected):
    assert list_camera_drifts(make_rows(*periods)) == expected


def test_unchanged_camera_never_drifts():
    rows = make_rows((1000, NORMAL))
    assert [count for count in range(0, 1000, 20) if find_drifts(rows[:count])] == []


def test_one_patients_many_poor_photographs_are_no_drift():
    rows = make_rows((200, NORMAL), (40, BLURRED))
    rows[200:] = [row._replace(patient_id="cataract", day=rows[-1].day) for row in rows[200:]]
    assert find_drifts(rows) == []


def test_negligible_difference_is_no_drift():
    rows = enumerate(make_rows((250, NORMAL)))
    assert find_drifts(x._replace(quality=0.87 if index < 200 else 0.86) for index, x in rows) == []


def test_retired_camera_is_not_reported():
    retired = make_rows((200, NORMAL), (50, BLURRED))
    current = make_rows((10, NORMAL), camera="B", first_day=date(2026, 1, 1))
    assert list_camera_drifts(retired + current) == []


def test_drift_is_shown_everywhere_and_named_in_no_metric(sqlite_store, broker_url, monkeypatch):
    measured = {"status": "measured", "site": ""}
    rows = [row._replace(**measured) for row in make_rows((200, NORMAL), (50, BLURRED))]
    monkeypatch.setattr(statistics, "iter_photographs", lambda *_, **__: iter(rows))
    expected = "Photographer Ngozi: the median quality has been 0.4"
    output = factories.run_cli_on_store(sqlite_store, "stats")
    assert expected in output
    assert "since about 2025-01-21" in output
    assert expected in review.create_client(sqlite_store).get("/statistics").text
    settings = Settings(database_url=sqlite_store.url, broker_url=broker_url)
    samples = [x for family in metrics.StatusCollector(settings).collect() for x in family.samples]
    assert [x.labels for x in samples if x.name == "opticdisc_drift" and x.value == 1] == [
        {"source": "camera", "measure": "quality"},
        {"source": "photographer", "measure": "quality"},
    ]
    assert "Ngozi" not in repr(samples)


def test_graders_agreement_counts_each_graders_last_reading_of_the_sample():
    gradings = [
        GradingRow(1, 1, "Ana", "outlined", 0, 0.9, 0.5),
        GradingRow(2, 1, "Ana", "outlined", 0, 0.6, 0.5),
        GradingRow(3, 1, "Ben", "outlined", 0, 0.65, 0.5),
        GradingRow(4, 2, "Ana", "accepted", 0, 0.4, 0.4),
        GradingRow(5, 3, "Ben", "pointed", 0, None, None),
    ]
    ana, ben = summarise_graders(gradings).values()
    assert (ana.photographs, ana.sample_photographs, ben.photographs) == (2, 1, 1)
    assert (ana.accepted_rate, ben.accepted_rate) == ((1, 1), (0, 0))
    assert (ana.program_agreement_rate, ben.program_agreement_rate) == ((1, 1), (0, 1))
    assert ana.peer_agreement_rate == ben.peer_agreement_rate == (1, 1)


def test_command_and_page_count_a_programme(store, tmp_path):
    def read_table(grouping):
        factories.run_cli_on_store(store, "stats", "--by", grouping, "--out", tmp_path / "s.csv")
        with (tmp_path / "s.csv").open(newline="") as file:
            return {row[grouping]: row for row in csv.DictReader(file)}

    client = review.create_grader_client(store, "Ana")
    assert read_table("month") == {}
    assert "No photograph has been measured" in client.get("/statistics").text

    north = {"site": "<b>North", "acquisition_date": date(2025, 3, 4)}
    review.add_case(store, 1, "measured", cdr=0.9, patient_id="A", eye="R", **north)
    review.add_case(store, 2, "measured", cdr=0.8, patient_id="A", eye="L", **north)
    reviewed_id = review.add_case(store, 3, cdr=0.3, patient_id="B", eye="R", **north)
    review.add_case(store, 4, "ungradable", reason="it is blurred; take it again", **north)
    review.add_case(store, 5, "measured", acquisition_date=date(2025, 5, 1))
    review.add_case(store, 6, "skipped", **north)
    review.post_action(client, reviewed_id).raise_for_status()
    factories.run_cli_on_store(store, "referral", "A", "--status", "closed", "--outcome", "suspect")

    months = read_table("month")
    assert {key: row["photographs"] for key, row in months.items()} == {
        "2025-03": "4",
        "2025-05": "1",
    }
    row = read_table("site")["<b>North"]
    names = (
        "retake_rate",
        "retake_rate_high",
        "review_rate",
        "visits",
        "referral_rate",
        "confirmed_rate",
    )
    assert [float(row[name]) for name in names] == [0.25, 0.6994, 0.25, 2, 0.5, 1]
    assert 0 <= float(row["median_hours_to_decision"]) < 1
    assert months["2025-05"]["referral_rate"] == ""
    assert read_table("grader")["Ana"]["accepted_rate"] == "1.0"
    page = client.get("/statistics").text
    assert '<dd id="volume">5</dd>' in page
    assert re.findall(r'class="bar".*?<title>(\d+)', page)[:3] == ["4", "0", "1"]
    assert "&lt;b&gt;North" in page
    assert "<td>It is blurred</td><td>1</td>" in page
    assert "<td>Suspect</td><td>1</td>" in page


def test_slow_value_is_served_while_its_successor_is_computed(monkeypatch):
    monkeypatch.setattr(cache, "_MAX_DUTY_CYCLE", float("inf"))
    permits, values = threading.Semaphore(), iter(range(3))
    value_cache = cache.BackgroundCache(lambda: permits.acquire() and next(values))
    assert value_cache.get_value() == 0
    monkeypatch.setattr(cache, "_MAX_SYNCHRONOUS_CPU_S", -1)
    assert (value_cache.get_value(), value_cache.is_refreshing) == (0, True)
    permits.release()
    value_cache._thread.join()
    assert value_cache.get_value() == 1
    permits.release()
