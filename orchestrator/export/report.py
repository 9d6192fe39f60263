"""report.html: a summary, the patients, the CDR histogram and a gallery, in one file."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from datetime import date
from itertools import batched
from pathlib import Path
from typing import Any

from opticdisc.orchestrator.export.methods_paragraph import MethodsParagraph
from opticdisc.orchestrator.export.patient_tables import TableStatistics
from opticdisc.orchestrator.export.summary import Summary
from opticdisc.orchestrator.screening.eyes import flag_photographs
from opticdisc.orchestrator.screening.flags import NOT_ASSESSED
from opticdisc.orchestrator.screening.summaries import PATIENT_COLUMNS
from opticdisc.orchestrator.templates.rendering import templates
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.statuses import MEASURED, REVIEW, STATUS_ORDER
from opticdisc.shared.store import policies
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.export_index import DiskSorter
from opticdisc.shared.store.result_reader import FileResult

# Beyond this the gallery keeps the least certain results, so that the file still opens.
MAX_GALLERY_FILES = 20_000
_BIN_COUNT = 20
_PAGE_CARDS = 1000
_CARD_COLUMNS = (
    *("file", "status", "reason", "cdr", "cdr_low", "cdr_high", "doubt"),
    *("patient_id", "eye", "date", "overlay"),
)


class HtmlReport:
    def __init__(self, store: Store, output_directory: Path) -> None:
        self._store, self._path = store, output_directory / "report.html"
        self._histogram = {MEASURED: [0] * _BIN_COUNT, REVIEW: [0] * _BIN_COUNT}
        # The files that are not in the histogram, by cause.
        self._excluded: Counter[str] = Counter()
        self._methods = MethodsParagraph()
        # Each card's photograph id and cells.
        self._gallery: DiskSorter[tuple[int, list[Any]]] = DiskSorter()

    def add_file(self, file: FileResult, row: dict[str, Any]) -> None:
        result = file.result
        self._methods.add_file(file)
        if result.cdr is None or file.duplicate_of:
            self._excluded["no_cdr" if result.cdr is None else "duplicate"] += 1
        else:
            self._histogram[result.status][min(int(result.cdr * _BIN_COUNT), _BIN_COUNT - 1)] += 1
        card = result.photograph_id or 0, [_to_json(row[name]) for name in _CARD_COLUMNS]
        self._gallery.add(card, STATUS_ORDER.index(result.status), -(result.doubt or 0))

    def write_report(self, summary: Summary, statistics: TableStatistics) -> None:
        partial_path = self._path.with_suffix(".html.partial")
        policy = policies.get_active_policy(self._store)
        patients = statistics.most_urgent
        with closing(self._gallery):
            page = templates.get_template("report.html").stream(
                created_at=time.time(),
                policy=policy,
                summary=summary,
                eye_flags=statistics.flags,
                actions=statistics.actions,
                patients=[{key: _to_json(row[key]) for key in PATIENT_COLUMNS} for row in patients],
                methods=self._methods.format_text(),
                histogram=self._histogram,
                excluded=self._excluded,
                fields=("flag", *_CARD_COLUMNS),
                cards=self._iter_cards(policy),
                max_card_count=MAX_GALLERY_FILES,
            )
            page.dump(str(partial_path), "utf-8")
        partial_path.replace(self._path)

    def _iter_cards(self, policy: Policy) -> Iterator[list[Any]]:
        for page in batched(
            self._gallery.iter_sorted(MAX_GALLERY_FILES), _PAGE_CARDS, strict=False
        ):
            with self._store.read() as connection:
                flags = flag_photographs(connection, policy, [id_ for id_, _ in page])
            for id_, cells in page:
                yield [flags[id_].flag if id_ in flags else NOT_ASSESSED, *cells]


def _to_json(cell: Any) -> Any:
    return str(cell) if isinstance(cell, date) else cell
