"""The worklist: its order, pages and length, and its filters by date and by patient."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from opticdisc.shared.domain.statuses import (
    FAILED,
    MEASURED,
    PENDING,
    REVIEW,
    SKIPPED,
    STATUS_ORDER,
    UNGRADABLE,
)
from opticdisc.shared.store.database import Connection
from opticdisc.shared.store.decisions import SAMPLED_IDS
from opticdisc.shared.store.schema import current_decisions, drafts, files, jobs, photographs

# Up to this many matches are searched for once, and not again for each part of the list.
_MAX_PREFETCHED_MATCHES = 2000
_MAX_WORD_COUNT = 4
_DAY_S = 86_400
# Every system can turn these into a timestamp.
MIN_DATE, MAX_DATE = date(1971, 1, 1), date(2999, 1, 1)
# Aliases keep these tables separate from those of the query that uses the conditions.
_photographs, _files = photographs.alias("matching"), files.alias("matching_files")
_IDS = sa.select(_photographs.c.id)


@dataclass(frozen=True, kw_only=True)
class Search:
    since: date | None = None
    until: date | None = None
    # A patient's id; if nobody has it, part of an id, a name or a file's name.
    patient: str = ""
    # A patient's id and nothing else.
    patient_id: str = ""


class SearchFilter:
    """The conditions that the filters by date and by patient put on every part of the list."""

    def __init__(self, connection: Connection, search: Search) -> None:
        self._connection, self._search, self._text = connection, search, search.patient.strip()
        self._is_sqlite = connection.dialect.name == "sqlite"
        self._predicates: list[Callable[[Any], Any]] = []
        self._patient_ids = [search.patient_id] if search.patient_id else []
        if search.since or search.until:
            self._restrict_to(_IDS.where(self._build_date_condition(_photographs)))
        if self._text and self._is_patient_id(self._text):
            self._patient_ids.append(self._text)
            self._text = ""
        for patient_id in self._patient_ids:
            self._restrict_to(_IDS.where(_photographs.c.patient_id == patient_id))
        if self._text:
            self._restrict_to(*self._build_text_queries())

    def build_conditions(self, id_: Any) -> list[Any]:
        """Return the conditions on a photograph's id, or on that of a rejected file."""
        if id_ is not files.c.id:
            return [predicate(id_) for predicate in self._predicates]
        conditions = [
            self._build_date_condition(files),
            *(files.c.patient_id == x for x in self._patient_ids),
        ]
        if self._text:
            columns = files.c["patient_id", "path"]
            conditions.append(
                sa.or_(*(self._build_contains(column, self._text) for column in columns))
            )
        return conditions

    def _is_patient_id(self, text: str) -> bool:
        photographed = sa.exists().where(_photographs.c.patient_id == text)
        has_rejected_file = sa.exists().where(
            _files.c.status.is_not(None), _files.c.patient_id == text
        )
        return bool(self._connection.scalar(sa.select(photographed | has_rejected_file)))

    def _restrict_to(self, *queries: sa.Select) -> None:
        """Keep only the photographs whose id one of `queries` returns."""
        matches = sa.union_all(*queries)
        ids = list(self._connection.scalars(matches.limit(_MAX_PREFETCHED_MATCHES)))
        if len(ids) < _MAX_PREFETCHED_MATCHES:
            self._predicates.append(lambda id_: id_.in_(ids))
        elif self._is_sqlite:
            self._predicates.append(lambda id_: id_.in_(matches))
        else:
            # Only in this form may PostgreSQL test row by row, and stop when the page is full.
            self._predicates.append(
                lambda id_: sa.or_(
                    *(x.where(x.selected_columns[0] == id_).exists() for x in queries)
                )
            )

    def _build_date_condition(self, table: Any) -> Any:
        since, until = self._search.since or MIN_DATE, self._search.until or MAX_DATE
        arrived = table.c.arrived_at.between(
            _get_midnight_s(since), _get_midnight_s(until) + _DAY_S
        )
        acquired = table.c.acquisition_date.between(self._search.since or date.min, until)
        return acquired | (table.c.acquisition_date.is_(None) & arrived)

    def _build_text_queries(self) -> tuple[sa.Select, sa.Select]:
        # Match each word alone, since DICOM separates the parts of a name with "^".
        words = self._text.split()[:_MAX_WORD_COUNT]
        matches_name = sa.and_(
            *(self._build_contains(_photographs.c.patient_name, word) for word in words)
        )
        matches_patient = self._build_contains(_photographs.c.patient_id, self._text) | matches_name
        # An index holds just these two columns. Searching it reads a tenth as much as the table.
        patients = sa.select(*_photographs.c["patient_name", "patient_id"]).where(matches_patient)
        matches = self._connection.execute(patients.limit(_MAX_PREFETCHED_MATCHES)).all()
        if len(matches) < _MAX_PREFETCHED_MATCHES:
            matches_patient &= _photographs.c.patient_id.in_(
                {x.patient_id for x in matches if x.patient_id}
            ) | (
                _photographs.c.patient_name.in_(
                    {x.patient_name for x in matches if not x.patient_id}
                )
            )
        by_file = sa.select(_files.c.photograph_id).where(
            self._build_contains(_files.c.path, self._text)
        )
        return _IDS.where(matches_patient), by_file

    def _build_contains(self, column: Any, text: str) -> Any:
        """The condition that a column contains a text, in any letter case.

        The database folds only ASCII, which is several times quicker, so other letters are tried in
        lower, upper and title case.
        """
        if not self._is_sqlite:
            column = sa.func.lower(column.collate("C"))
        spellings = {
            x.encode().lower().decode() for x in (text.lower(), text.upper(), text.title())
        }
        patterns = (
            "%" + re.sub("([%_/])", r"/\1", spelling) + "%" for spelling in sorted(spellings)
        )
        return sa.or_(*(column.like(pattern, escape="/") for pattern in patterns))


def _get_midnight_s(day: date) -> float:
    return datetime.combine(day, datetime.min.time()).timestamp()


# The lists that are not simply those of one status.
OPEN, DECIDED, DRAFTS, SAMPLE, ALL = "open", "decided", "drafts", "sample", "all"
# Counting a whole archive would take longer than the rest of a page.
MAX_COUNTED_ENTRIES = 9_999
# The product of two numbers below this prime still fits in 64 bits.
_PRIME = 2**31 - 1


class EntryCount(NamedTuple):
    entries: int
    # False if counting stopped early, so that there may be more.
    is_exact: bool = True


@dataclass(frozen=True, kw_only=True)
class WorklistPosition:
    """An entry's position in the list. A rejected file has no photograph."""

    cursor: str
    photograph_id: int | None = None
    file_id: int | None = None


@dataclass(frozen=True)
class _Segment:
    """A contiguous part of the list, in descending order of rank and then of id."""

    id: Any
    rank: Any
    where: Any


def _build_sample_rank(id_: Any) -> Any:
    """Return a photograph's pseudo-random rank, which depends only on `id_`."""
    mixed = sa.cast(id_, sa.BigInteger) * 1_583_458_089 % _PRIME
    # Without the square, the sample would step through the archive at even intervals.
    return mixed * (mixed + 784_588_716) % _PRIME


def _build_segments(status: str, owner: str = "") -> list[_Segment]:
    def build_decided_segment(*conditions: Any, rank: Any = current_decisions.c.doubt) -> _Segment:
        return _Segment(current_decisions.c.photograph_id, rank, sa.and_(*conditions))

    if status == ALL:
        return [segment for name in STATUS_ORDER for segment in _build_segments(name)]
    if status == OPEN:
        unconfirmed = build_decided_segment(
            current_decisions.c.status == UNGRADABLE, ~current_decisions.c.by_person
        )
        return [*_build_segments(REVIEW), unconfirmed]
    if status == DECIDED:
        return [
            build_decided_segment(
                current_decisions.c.by_person, rank=current_decisions.c.decision_id
            )
        ]
    if status == DRAFTS:
        own = (drafts.c.owner == owner) & ~drafts.c.is_sampled
        return [_Segment(drafts.c.photograph_id, drafts.c.photograph_id, own)]
    if status == SAMPLE:
        id_, is_gradable = (
            current_decisions.c.photograph_id,
            current_decisions.c.status.in_([MEASURED, REVIEW]),
        )
        return [
            build_decided_segment(
                is_gradable, id_.not_in(SAMPLED_IDS.correlate(None)), rank=_build_sample_rank(id_)
            )
        ]
    if status == PENDING:
        has_job = photographs.c.id.in_(sa.select(jobs.c.photograph_id))
        undecided = ~sa.exists().where(current_decisions.c.photograph_id == photographs.c.id)
        return [_Segment(photographs.c.id, photographs.c.id, has_job & undecided)]
    rejected_files = [_Segment(files.c.id, files.c.id, files.c.status == status)]
    return [
        build_decided_segment(current_decisions.c.status == status),
        *rejected_files * (status in (FAILED, SKIPPED)),
    ]


class Worklist:
    """The lists, filtered by a search, for as long as the connection is open."""

    def __init__(self, connection: Connection, search: Search, owner: str = "") -> None:
        """`owner` says whose drafts are listed."""
        self._connection, self._owner = connection, owner
        self._filter = SearchFilter(connection, search)

    def list_positions(self, status: str, after: str, limit: int) -> list[WorklistPosition]:
        """Return the positions after the cursor `after`, or the first ones if it is empty."""
        return _list_positions(
            self._connection, self._build_filtered_segments(status), after, limit
        )

    def count_entries(self, statuses: Iterable[str]) -> dict[str, EntryCount]:
        def select_count(segment: _Segment) -> Any:
            limited = (
                sa.select(segment.id).where(segment.where).limit(MAX_COUNTED_ENTRIES + 1).subquery()
            )
            return sa.select(sa.func.count()).select_from(limited).scalar_subquery()

        totals = (
            sum(map(select_count, self._build_filtered_segments(x)), sa.literal(0)).label(x)
            for x in statuses
        )
        counts = self._connection.execute(sa.select(*totals)).one()._asdict()
        return {
            x: EntryCount(min(n, MAX_COUNTED_ENTRIES), n <= MAX_COUNTED_ENTRIES)
            for x, n in counts.items()
        }

    def _build_filtered_segments(self, status: str) -> list[_Segment]:
        return [
            replace(
                segment, where=sa.and_(segment.where, *self._filter.build_conditions(segment.id))
            )
            for segment in _build_segments(status, self._owner)
        ]


def _list_positions(
    connection: Connection, segments: list[_Segment], after: str, limit: int
) -> list[WorklistPosition]:
    first, rank, last_id = after.split("_") if after else ("0", "", "")
    positions: list[WorklistPosition] = []
    for index, segment in list(enumerate(segments))[int(first) :]:
        query = sa.select(segment.id.label("entry_id"), segment.rank.label("entry_rank")).where(
            segment.where
        )
        if after and index == int(first):
            last = (int(rank) if rank.isdigit() else float(rank), int(last_id))
            query = query.where(sa.tuple_(segment.rank, segment.id) < last)
        query = query.order_by(segment.rank.desc(), segment.id.desc()).limit(limit - len(positions))
        key = "file_id" if segment.id is files.c.id else "photograph_id"
        positions += [
            WorklistPosition(
                cursor=f"{index}_{row.entry_rank!r}_{row.entry_id}", **{key: row.entry_id}
            )
            for row in connection.execute(query).all()
        ]
        if len(positions) == limit:
            break
    return positions


def get_ids_graded_after(
    connection: Connection, photograph_ids: list[int], decision_id: int
) -> set[int]:
    """Return those of the photographs that a person has decided on since that decision."""
    graded = sa.select(current_decisions.c.photograph_id).where(
        current_decisions.c.photograph_id.in_(photograph_ids),
        current_decisions.c.by_person,
        current_decisions.c.decision_id > decision_id,
    )
    return set(connection.scalars(graded))
