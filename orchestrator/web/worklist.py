"""The worklist: photographs by descending error probability, filtered and paginated."""

import time
from dataclasses import dataclass, replace

from opticdisc.orchestrator.intake.incoming import UPLOAD
from opticdisc.orchestrator.screening.eyes import flag_photographs
from opticdisc.orchestrator.screening.flags import NOT_ASSESSED, FlagResult
from opticdisc.orchestrator.web.filters import Filter, PageFilter
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.statuses import FAILED, STATUS_ORDER
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.store import decisions, files, result_reader
from opticdisc.shared.store.database import Connection
from opticdisc.shared.store.patients import get_latest_ids
from opticdisc.shared.store.result_reader import FileResult
from opticdisc.shared.store.worklist import (
    ALL,
    DECIDED,
    DRAFTS,
    OPEN,
    SAMPLE,
    EntryCount,
    Search,
    Worklist,
    WorklistPosition,
)

# A flag depends on the policy and the other eye, so it is computed, for this many rows at once.
_FLAG_CHUNK_SIZE = 200
# After this timeout, a search for a rare flag returns a partial page and a continuation cursor.
_FLAG_SEARCH_TIMEOUT_S = 0.05
# Flags are counted in one chunk of each list, so that the page opens quickly. The loaded page then
# requests a count over this many rows.
_MAX_FLAGS_COUNTED = 3000


@dataclass(frozen=True, kw_only=True)
class Entry:
    cursor: str = ""
    path: str
    result: PhotographResult
    flag_result: FlagResult
    # Set for an upload that failed, which can be dismissed.
    failed_upload_id: int | None = None


@dataclass(frozen=True, kw_only=True)
class SampleProgress:
    graded_count: int
    # The minimum and recommended sample sizes for `tune` to fit a grader calibration.
    min_count: int = 15
    recommended_count: int = 40


class Listing:
    """The worklist of each status under one set of filters; valid while `connection` is open."""

    def __init__(self, connection: Connection, filters: Filter, policy: Policy, owner: str) -> None:
        self._connection, self._filters, self._policy = connection, filters, policy
        search = Search(**filters.model_dump(include={"since", "until", "patient", "patient_id"}))
        self._worklist = Worklist(connection, search, owner)
        self._flags: dict[int, str] = {}

    def get_page(self, after: str, limit: int) -> tuple[list[WorklistPosition], str | None]:
        """Return up to `limit` positions, and the next cursor, or None at the end of the list."""
        status = self._filters.status
        if self._filters.flag is None:
            matches = self._worklist.list_positions(status, after, limit + 1)
            return matches[:limit], matches[limit - 1].cursor if len(matches) > limit else None
        matches = []
        deadline_s = time.monotonic() + _FLAG_SEARCH_TIMEOUT_S
        while True:
            chunk = self._worklist.list_positions(status, after, _FLAG_CHUNK_SIZE)
            matches += self._filter_by_flag(chunk)
            if len(matches) > limit:
                return matches[:limit], matches[limit - 1].cursor
            if len(chunk) < _FLAG_CHUNK_SIZE:
                return matches, None
            after = chunk[-1].cursor
            if time.monotonic() > deadline_s:
                return matches, after

    def count_by_status(self, *, is_thorough: bool) -> dict[str, EntryCount]:
        """Return how many entries of each list pass the filters."""
        statuses = (OPEN, *STATUS_ORDER, DRAFTS, DECIDED)
        if self._filters.flag is None:
            counts = self._worklist.count_entries(statuses)
        else:
            max_rows = _MAX_FLAGS_COUNTED if is_thorough else _FLAG_CHUNK_SIZE
            counts = {status: self._count_by_flag(status, max_rows) for status in statuses}
        parts = [counts[status] for status in STATUS_ORDER]
        total = EntryCount(
            sum(part.entries for part in parts), all(part.is_exact for part in parts)
        )
        return counts | {ALL: total}

    def _count_by_flag(self, status: str, max_rows: int) -> EntryCount:
        positions = self._worklist.list_positions(status, "", max_rows)
        return EntryCount(len(self._filter_by_flag(positions)), len(positions) < max_rows)

    def _filter_by_flag(self, positions: list[WorklistPosition]) -> list[WorklistPosition]:
        if new_ids := [id_ for id_ in get_photograph_ids(positions) if id_ not in self._flags]:
            results = flag_photographs(self._connection, self._policy, new_ids)
            self._flags |= {id_: item.flag for id_, item in results.items()}
        return [
            position
            for position in positions
            if self._flags.get(position.photograph_id or 0, NOT_ASSESSED) == self._filters.flag
        ]


def get_start_decision_id(connection: Connection, filters: PageFilter) -> int:
    return get_latest_ids(connection).decision_id if filters.begun is None else filters.begun


def get_sample_progress(connection: Connection) -> SampleProgress:
    return SampleProgress(graded_count=len(decisions.get_sampled_photograph_ids(connection)))


def list_sample_batch(connection: Connection) -> list[WorklistPosition]:
    """Return the next batch of the sample. A longer list would let graders select easy cases."""
    progress = get_sample_progress(connection)
    limit = progress.recommended_count - progress.graded_count % progress.recommended_count
    return Worklist(connection, Search()).list_positions(SAMPLE, "", limit)


def load_entries(
    connection: Connection, positions: list[WorklistPosition], policy: Policy
) -> list[Entry]:
    """Omit photographs that were erased or merged after `positions` was read."""
    ids = get_photograph_ids(positions)
    results = result_reader.get_results(connection, ids)
    flags = flag_photographs(connection, policy, ids)
    first_paths = files.get_first_paths(connection, ids)
    file_ids = [position.file_id for position in positions if position.file_id]
    rejected = {
        file.file_id: file for file in result_reader.list_file_results(connection, file_ids)
    }
    entries = []
    for position in positions:
        if (id_ := position.photograph_id) in results and id_ in flags:
            path, result, flag_result = first_paths.get(id_, ""), results[id_], flags[id_]
        elif file := rejected.get(position.file_id or 0):
            path, result, flag_result = file.path, file.result, FlagResult(NOT_ASSESSED)
        else:
            continue
        entry = Entry(cursor=position.cursor, path=path, result=result, flag_result=flag_result)
        if result.status == FAILED:
            entry = replace(entry, failed_upload_id=_find_upload_id(connection, position, rejected))
        entries.append(entry)
    return entries


def _find_upload_id(
    connection: Connection, position: WorklistPosition, rejected: dict[int, FileResult]
) -> int | None:
    if position.file_id:
        return position.file_id if rejected[position.file_id].source == UPLOAD else None
    photograph_files = files.list_photograph_files(connection, position.photograph_id or 0)
    return next((file.id for file in photograph_files if file.source == UPLOAD), None)


def get_photograph_ids(positions: list[WorklistPosition]) -> list[int]:
    return [position.photograph_id for position in positions if position.photograph_id]
