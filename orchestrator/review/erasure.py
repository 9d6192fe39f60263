"""The plan for erasing a patient: which files `forget` deletes, and which it retains."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from opticdisc.shared.store import aliases, erasure, patients
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.erasure import AssignedFile, ErasureSelection

# A shorter id could match a day, a year or an image number in a path.
_MIN_DISTINCTIVE_ID_LENGTH = 5

# An input directory, and the relative path of a directory at or below it.
type _Directory = tuple[str, PurePosixPath]
_ROOT = PurePosixPath()


@dataclass(frozen=True, kw_only=True)
class ErasurePlan:
    selection: ErasureSelection
    # Files that may belong to the patient or name them, each with the reason it is retained.
    retained_files: list[tuple[AssignedFile, str]]


def plan_patient_erasure(store: Store, patient_id: str) -> ErasurePlan:
    """Select the patient's files, and unassigned files in directories with no other patient.

    An unassigned photograph may be any patient's, so it is selected only if its path matches.
    """
    with store.read() as connection:
        patient = patients.find_patient(connection, patient_id)
        if patient is None:
            return ErasurePlan(selection=ErasureSelection(), retained_files=[])
        all_ids = aliases.list_all_ids(connection, aliases.resolve_id(connection, patient.id))
        records = list(filter(None, (patients.find_patient(connection, x) for x in all_ids)))
        patient = records[0]
        identifiers = [
            _tokenise(name, max_components=2)
            for id_ in all_ids
            for name in erasure.get_patient_names(connection, id_)
        ]
        reassigned_ids = {
            x for id_ in all_ids for x in erasure.list_reassigned_ids(connection, id_)
        }
    identifiers += [
        _tokenise(x.issued_id) for x in records if len(x.issued_id) >= _MIN_DISTINCTIVE_ID_LENGTH
    ]

    def has_matching_path(file: AssignedFile) -> bool:
        tokens = _tokenise(f"{PurePosixPath(file.origin).name}/{file.path}")
        return any(identifier and identifier <= tokens for identifier in identifiers)

    selected = [
        file for file in erasure.iter_assigned_files(store) if file.patient_id == patient.id
    ]
    # Those that contain a file of this patient, and none of another.
    directories = {directory for file in selected for directory in _list_parents(file)}
    for file in erasure.iter_assigned_files(store):
        if directories and file.patient_id not in ("", patient.id):
            directories.difference_update(_list_parents(file))

    ambiguous: list[tuple[AssignedFile, str]] = []
    for file in erasure.iter_assigned_files(store):
        if file.patient_id == patient.id:
            continue
        if file.photograph_id in reassigned_ids:
            ambiguous.append((file, "a correction took it from this patient"))
        elif file.patient_id or not (parents := directories.intersection(_list_parents(file))):
            if has_matching_path(file):
                ambiguous.append((file, "it is not filed under this patient, but its path fits"))
        elif has_matching_path(file) or (
            not file.photograph_id and parents != {(file.origin, _ROOT)}
        ):
            selected.append(file)
        elif file.photograph_id:
            ambiguous.append((file, "it lies beside this patient's files, and names no patient"))
    photograph_ids = {file.photograph_id for file in selected if file.photograph_id}
    selection = ErasureSelection(
        # Delete unassigned photographs first: only the patient's own identify their directories.
        photograph_ids=list(
            dict.fromkeys(file.photograph_id for file in reversed(selected) if file.photograph_id)
        ),
        file_ids=[file.id for file in selected if not file.photograph_id],
        patient_id=patient.id,
    )
    retained = [
        (file, reason) for file, reason in ambiguous if file.photograph_id not in photograph_ids
    ]
    return ErasurePlan(selection=selection, retained_files=retained)


def _list_parents(file: AssignedFile) -> list[_Directory]:
    return [(file.origin, directory) for directory in PurePosixPath(file.path).parents]


def _tokenise(text: str, max_components: int | None = None) -> frozenset[str]:
    """Return the case-folded words. `max_components=2` limits a DICOM name to family and given."""
    prefix = " ".join(text.split("=")[0].split("^")[:max_components]) if max_components else text
    return frozenset(re.findall(r"[^\W_]+", prefix.casefold()))
