"""Resolution of a command-line argument to a stored file, photograph or patient."""

import hashlib
import re
from pathlib import Path

from opticdisc.orchestrator.intake.incoming import to_storable_text
from opticdisc.orchestrator.intake.walker import FileEntry
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.paths import is_file
from opticdisc.shared.spreadsheet import unescape_formula
from opticdisc.shared.store import files, patients, photographs
from opticdisc.shared.store.database import Connection, Store
from opticdisc.shared.store.files import StoredFile

_ID_PATTERN = re.compile(r"(id:)?([0-9]{1,18})")
_MAX_CANDIDATES = 5


def resolve_patient_id(store: Store, text: str) -> str:
    """Return the patient id that `text` means, which may be spelled as in the CSV tables."""
    text = to_storable_text(text.strip())
    with store.read() as connection:
        return text if patients.find_patient(connection, text) else unescape_formula(text)


def find_file(store: Store, text: str) -> StoredFile:
    """Return the stored file for an id, a file on disk, a stored path or name, or a UID.

    Raise if `text` matches several photographs, or is also a patient's id.
    """
    id_match, rows = _ID_PATTERN.fullmatch(text), []
    with store.read() as connection:
        if id_match and (first_file := files.get_first_file(connection, int(id_match[2]))):
            rows.append(first_file)
        if not (id_match and id_match[1]):
            # A PACS often numbers its files, so a number may be a name too.
            matched_ids = {row.photograph_id for row in rows}
            matches = _find_matching_files(connection, Path(text))
            if not matches and (unescaped := unescape_formula(text)) != text:
                matches = _find_matching_files(connection, Path(unescaped))
            rows += [row for row in matches if row.photograph_id not in matched_ids]
            _reject_patient_id(connection, text, rows)
    if not rows:
        raise OpticDiscError(
            f"The store has no photograph {text!r}. Give a path as in results.csv, an unchanged "
            "file that was taken in, or an id; add --run DIR for a folder of `opticdisc run`."
        )
    if len(rows) > 1:
        candidates = ", ".join(_format_candidate(row) for row in rows)
        raise OpticDiscError(f"{text!r} fits several photographs. Give one, such as {candidates}.")
    return rows[0]


def find_photograph_id(store: Store, text: str) -> int:
    row = find_file(store, text)
    if row.photograph_id is None:
        raise OpticDiscError(f"{text!r} holds no photograph. It is {row.status}: {row.reason}.")
    return row.photograph_id


def _reject_patient_id(connection: Connection, text: str, matches: list[StoredFile]) -> None:
    patient = patients.find_typed_patient(connection, to_storable_text(text.strip()))
    photograph_ids = (
        photographs.list_patient_photograph_ids(connection, patient.id, _MAX_CANDIDATES)
        if patient
        else []
    )
    if not photograph_ids or photograph_ids == [row.photograph_id for row in matches]:
        return
    first_files = filter(None, (files.get_first_file(connection, id_) for id_ in photograph_ids))
    candidates = ", ".join(map(_format_candidate, first_files))
    hint = f"Give one of the patient's photographs, such as {candidates}"
    if not matches:
        raise OpticDiscError(f"{text!r} is a patient, not a photograph. {hint}.")
    alternative = _format_candidate(matches[0])
    raise OpticDiscError(
        f"{text!r} is both a patient and a photograph. {hint}; or else {alternative}."
    )


def _format_candidate(row: StoredFile) -> str:
    path = repr(str(Path(row.origin, row.path)))
    return f"id:{row.photograph_id} for {path}" if row.photograph_id else path


def _find_matching_files(connection: Connection, path: Path) -> list[StoredFile]:
    sha256 = None
    if is_file(path):
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    path_hash = FileEntry(root_directory=str(path.parent.resolve()), path=path.name).path_hash
    return files.find_best_matches(
        connection,
        path_hash=path_hash,
        sha256=sha256,
        name=to_storable_text(path.as_posix()),
        limit=_MAX_CANDIDATES,
    )
