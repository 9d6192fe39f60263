"""Patients, visits and eyes as records, and the source of what is known of a photograph."""

import hashlib
import json
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date, datetime
from itertools import count, islice, product
from typing import Any, NamedTuple

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_METADATA_FIELDS = ("patient_id", "patient_name", "eye", "taken_on")
_PAGE_ROWS = 5000


def upgrade() -> None:
    _create_tables()
    _VisitAssigner(op.get_bind()).assign_all()
    op.create_index("ix_visits_patient_id_day", "visits", ["patient_id", "day"])
    op.create_index("ix_claims_photograph_id", "claims", ["photograph_id"])
    op.create_index("ix_claims_patient_id", "claims", ["patient_id"])
    op.create_index("ix_photographs_eye_id", "photographs", ["eye_id"])
    has_eye = sa.text("eye_id IS NOT NULL")
    op.create_index(
        "ix_files_eye_id", "files", ["eye_id"], sqlite_where=has_eye, postgresql_where=has_eye
    )


def _create_tables() -> None:
    def numbered(name: str, *parts: Any) -> sa.Table:
        key = sa.PrimaryKeyConstraint("id", name=f"pk_{name}")
        id_column = sa.Column("id", Id, nullable=False)
        return op.create_table(name, id_column, *parts, key, sqlite_autoincrement=True)

    def owner(table: str, column: str, parent: str) -> sa.ForeignKeyConstraint:
        name = f"fk_{table}_{column}"
        return sa.ForeignKeyConstraint([column], [f"{parent}.id"], name=name, ondelete="CASCADE")

    op.create_table(
        "patients",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("issued_id", sa.Text(), nullable=False),
        sa.Column("issuer", sa.Text(), server_default="", nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_patients"),
    )
    numbered(
        "visits",
        sa.Column("patient_id", sa.Text(), nullable=False),
        sa.Column("occasion", sa.Text(), nullable=False),
        sa.Column("taken_on", sa.Date()),
        sa.Column("day", sa.Date(), nullable=False),
        sa.UniqueConstraint("patient_id", "occasion", name="uq_visits_patient_id_occasion"),
        owner("visits", "patient_id", "patients"),
    )
    numbered(
        "eyes",
        sa.Column("visit_id", Id, nullable=False),
        sa.Column("side", sa.Text(), server_default="", nullable=False),
        sa.UniqueConstraint("visit_id", "side", name="uq_eyes_visit_id_side"),
        owner("eyes", "visit_id", "visits"),
    )
    numbered(
        "claims",
        sa.Column("photograph_id", Id, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("said_by", sa.Text(), server_default="", nullable=False),
        sa.Column("patient_id", sa.Text()),
        sa.Column("patient_name", sa.Text()),
        sa.Column("eye", sa.Text()),
        sa.Column("taken_on", sa.Date()),
        owner("claims", "photograph_id", "photographs"),
    )
    op.create_index("ix_patients_issued_id", "patients", ["issued_id"])
    op.add_column("photographs", sa.Column("batch", sa.Text(), server_default="", nullable=False))
    op.add_column("photographs", sa.Column("eye_id", Id))
    op.add_column("files", sa.Column("eye_id", Id))


class _File(NamedTuple):
    photograph_id: int | None
    arrived_at: float
    origin: str
    path: str
    mtime_ns: int | None
    sha256: str


class _Photograph(NamedTuple):
    id: int
    arrived_at: float
    identity: str
    patient_id: str
    patient_name: str
    eye: str
    taken_on: date | None
    study_uid: str
    dicom_json: str


def _define_table(name: str, *columns: str) -> sa.TableClause:
    return sa.table(name, *(sa.column(x, sa.Date() if x == "taken_on" else None) for x in columns))


_photographs = _define_table("photographs", *_Photograph._fields)
_files = _define_table("files", *_File._fields, "id", "patient_id", "eye", "taken_on")

# The visit of each photograph and rejected file. SQL derives the visits and eyes from it, and
# numbers them in the order in which they first appear.
_CREATE_FILING = """
CREATE TEMPORARY TABLE filing (
    place bigint, photograph_id bigint, file_id bigint, batch text,
    patient_id text, occasion text, taken_on date, day date, side text
)
"""
_VISIT_CONDITION = "visits.patient_id = filing.patient_id AND visits.occasion = filing.occasion"
_FILED = f"""(
    SELECT filing.photograph_id, filing.file_id, filing.batch, eyes.id AS eye_id FROM filing
    LEFT JOIN visits ON {_VISIT_CONDITION}
    LEFT JOIN eyes ON eyes.visit_id = visits.id AND eyes.side = filing.side
) AS filed"""
_FROM_FILING = (
    """
    INSERT INTO visits (id, patient_id, occasion, taken_on, day)
    SELECT row_number() OVER (ORDER BY place), patient_id, occasion, taken_on, day FROM filing
    WHERE place IN (
        SELECT min(place) FROM filing WHERE patient_id != '' GROUP BY patient_id, occasion
    )
    """,
    f"""
    INSERT INTO eyes (id, visit_id, side)
    SELECT row_number() OVER (ORDER BY min(place)), visits.id, side
    FROM filing JOIN visits ON {_VISIT_CONDITION} GROUP BY visits.id, side
    """,
    f"""
    UPDATE photographs SET batch = filed.batch, eye_id = filed.eye_id
    FROM {_FILED} WHERE filed.photograph_id = photographs.id
    """,
    f"""
    UPDATE files SET eye_id = filed.eye_id
    FROM {_FILED} WHERE filed.file_id IS NOT NULL AND filed.file_id = files.id
    """,
    "DROP TABLE filing",
)


class _VisitAssigner:
    """Every patient keeps the id that the tables showed, and so the pseudonym too."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection, self.is_sqlite = connection, connection.dialect.name == "sqlite"
        # The issued id and the issuer, by the store's id.
        self.patients: dict[str, tuple[str, str]] = {}
        self.places = count(1)

    def assign_all(self) -> None:
        op.execute(_CREATE_FILING)
        for page in self._pages(_photographs):
            self._file_photographs(list(map(_Photograph._make, page)))
        for page in self._pages(
            _files, _files.c.photograph_id.is_(None), _files.c.patient_id != ""
        ):
            self._insert(
                "filing",
                [self._filed(x, "", _make_import_key(x)) | {"file_id": x.id} for x in page],
            )
        patients = ({"id": k, "issued_id": v[0], "issuer": v[1]} for k, v in self.patients.items())
        while some := list(islice(patients, _PAGE_ROWS)):
            self._insert("patients", some)
        if not self.is_sqlite:
            op.execute("ANALYZE filing")
        for statement in _FROM_FILING:
            op.execute(statement)
        if not self.is_sqlite:
            for name in ("visits", "eyes"):
                op.execute(f"SELECT setval('{name}_id_seq', max(id)) FROM {name}")

    def _pages(self, table: sa.TableClause, *conditions: Any) -> Iterator[Sequence[Any]]:
        ordered = table.select().where(*conditions).order_by(table.c.id).limit(_PAGE_ROWS)
        after_id = 0
        while page := self.connection.execute(ordered.where(table.c.id > after_id)).all():
            yield page
            after_id = page[-1].id

    def _file_photographs(self, page: list[_Photograph]) -> None:
        files = defaultdict(list)
        file_query = sa.select(*_files.c[_File._fields]).order_by(_files.c.id)
        file_query = file_query.where(_files.c.photograph_id.between(page[0].id, page[-1].id))
        for file in map(_File._make, self.connection.execute(file_query).all()):
            files[file.photograph_id].append(file)
        assignments, claims = [], []
        for row in page:
            batch = (
                _make_import_key(files[row.id][0])
                if files[row.id]
                else f"{_to_date(row.arrived_at)} -"
            )
            header = json.loads(row.dicom_json or "{}")
            own_id = self._header_patient(header, row.patient_id)
            assignments.append(self._filed(row, row.study_uid, batch) | {"photograph_id": row.id})
            claims += _build_assertions(
                row, header, own_id, {x.sha256 for x in files[row.id]} - {""}
            )
        self._insert("filing", assignments)
        self._insert("claims", claims)

    def _header_patient(self, header: dict[str, str], filed_under: str) -> str:
        """Register the patient whom a DICOM header names, and return the store's id."""
        issued_id, issuer = header.get("PatientID", ""), header.get("IssuerOfPatientID", "")
        if not issued_id:
            return ""
        holder = self.patients.get(issued_id, ("", ""))[1]
        is_apart = filed_under == f"{issued_id}@{issuer}" or (
            filed_under != issued_id and issuer and holder not in ("", issuer)
        )
        patient_id = f"{issued_id}@{issuer}" if is_apart else issued_id
        if not self.patients.get(patient_id, ("", ""))[1]:
            self.patients[patient_id] = (issued_id, issuer)
        return patient_id

    def _filed(self, row: Any, study_uid: str, batch: str) -> dict[str, Any]:
        if row.patient_id:
            self.patients.setdefault(row.patient_id, (row.patient_id, ""))
        taken_on = row.taken_on and row.taken_on.isoformat()
        return {
            "place": next(self.places),
            "batch": batch,
            "patient_id": row.patient_id,
            "occasion": taken_on or study_uid or batch,
            "taken_on": taken_on,
            "day": taken_on or batch.split()[0],
            "side": row.eye,
        }

    def _insert(self, table: str, rows: list[dict[str, Any]]) -> None:
        """The rows have the same keys, and their dates are text."""
        if not rows:
            return
        names = ", ".join(rows[0])
        insert = f"INSERT INTO {table} ({names})"
        if self.is_sqlite:
            marks = ", ".join(f":{name}" for name in rows[0])
            self.connection.exec_driver_sql(f"{insert} VALUES ({marks})", rows)
        else:
            self.connection.exec_driver_sql(
                f"{insert} SELECT {names} FROM json_populate_recordset(NULL::{table}, %s)",
                (json.dumps(rows),),
            )


def _build_assertions(row: Any, header: dict[str, str], own_id: str, hashes: set[str]) -> list[Any]:
    """Return the file's assertion and, if a person has corrected that, the correction."""
    current = {name: getattr(row, name) for name in _METADATA_FIELDS}
    file_metadata = (
        _recover_file_metadata(row, header.get("PatientID", ""), hashes) if hashes else current
    )
    if own_id:
        file_metadata |= {"patient_id": own_id}
    is_same_patient = file_metadata["patient_id"] == row.patient_id
    file_metadata["patient_name"] = header.get(
        "PatientName", row.patient_name if is_same_patient else ""
    )
    assertions = {"unrecorded": {name: value for name, value in file_metadata.items() if value}}
    assertions["person"] = {
        name: value for name, value in current.items() if value != file_metadata[name]
    }
    blank = dict.fromkeys(_METADATA_FIELDS) | {
        "photograph_id": row.id,
        "created_at": row.arrived_at,
    }
    return [
        blank | {name: x and str(x) for name, x in values.items()} | {"source": source}
        for source, values in assertions.items()
        if values
    ]


def _recover_file_metadata(row: Any, issued_id: str, hashes: set[str]) -> dict[str, Any]:
    """Recover the patient, eye and date that came with the file, from their hash in `identity`.

    If nothing fits, a person changed something, and every value is kept as a person's.
    """
    for patient_id, eye, taken_on, sha256 in product(
        (row.patient_id, issued_id, ""), (row.eye, "", "L", "R"), (row.taken_on, None), hashes
    ):
        if _hash_text(f"{sha256}\n{patient_id}\n{eye}\n{taken_on}") == row.identity:
            return {"patient_id": patient_id, "eye": eye, "taken_on": taken_on}
    return {"patient_id": "", "eye": "", "taken_on": None}


def _make_import_key(file: Any) -> str:
    day = _to_date(file.arrived_at if file.mtime_ns is None else file.mtime_ns / 1e9)
    return f"{day} {_hash_text(posixpath.dirname(f'{file.origin}/{file.path}'))}"


def _to_date(seconds: float) -> date:
    return datetime.fromtimestamp(max(seconds, 0)).astimezone().date()


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
