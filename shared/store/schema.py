"""The tables. Change one only together with a new revision in `migrations/versions`.

Times are seconds since 1970 (UTC) on the database's clock, so workers' clocks do not matter.

A column's `key` is its name in Python. Raw SQL and `Row._asdict()` use the stored name, and an
INSERT or UPDATE silently ignores an execution parameter that is not a key.
"""

import math
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from opticdisc.shared.domain.records import Contour
from opticdisc.shared.version import get_software_version


class now(sa.FunctionElement[float]):
    """The database's clock."""

    type = sa.Double()
    inherit_cache = True


@compiles(now, "postgresql")
def _compile_now_on_postgresql(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


@compiles(now, "sqlite")
def _compile_now_on_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


clock_us = sa.cast(now() * sa.literal_column("1000000"), sa.BigInteger)


class ContourType(sa.TypeDecorator[Contour]):
    """A contour in image pixels, stored as little-endian float32 pairs."""

    impl = sa.LargeBinary
    cache_ok = True

    def process_bind_param(self, value: Contour | None, dialect: sa.Dialect) -> bytes | None:
        # NumPy is imported late, so that `status` need not wait for it.
        import numpy as np

        return None if value is None else np.asarray(value, "<f4").tobytes()

    def process_result_value(self, value: bytes | None, dialect: sa.Dialect) -> Contour | None:
        import numpy as np

        return None if value is None else np.frombuffer(value, "<f4").reshape(-1, 2)


class FeaturesType(sa.TypeDecorator[Mapping[str, float]]):
    """Scalar features as a JSON object. JSON has no NaN, so null represents it."""

    impl = sa.JSON
    cache_ok = True

    def process_bind_param(self, value: Mapping[str, float] | None, dialect: sa.Dialect) -> Any:
        return {name: float(x) if math.isfinite(x) else None for name, x in (value or {}).items()}

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> dict[str, float]:
        return {name: math.nan if x is None else x for name, x in (value or {}).items()}


# SQLite auto-increments only a column declared as INTEGER, which is 64 bits there.
Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
    }
)


def _define_table_with_id(name: str, *items: Any) -> sa.Table:
    """Return a table whose ids increase and are never reused."""
    id_column = sa.Column("id", Id, primary_key=True)
    return sa.Table(name, metadata, id_column, *items, sqlite_autoincrement=True)


def _define_photograph_id(*, nullable: bool = False, **options: Any) -> sa.Column[int]:
    parent = sa.ForeignKey("photographs.id", ondelete="CASCADE")
    return sa.Column("photograph_id", Id, parent, nullable=nullable, **options)


def _define_dependent_key(name: str, parent: str) -> sa.Column[int]:
    """Return a primary key that references `parent`, with cascading deletion."""
    foreign_key = sa.ForeignKey(parent, ondelete="CASCADE")
    return sa.Column(name, Id, foreign_key, primary_key=True, autoincrement=False)


def _define_text(name: str, **options: Any) -> sa.Column[str]:
    return sa.Column(name, sa.Text, nullable=False, server_default="", **options)


def _define_timestamp(name: str, **options: Any) -> sa.Column[float]:
    return sa.Column(name, sa.Double, nullable=False, default=now(), **options)


def _define_revision(name: str = "revision", **options: Any) -> sa.Column[int]:
    """See `patients.build_next_revision`."""
    return sa.Column(name, sa.BigInteger, nullable=False, server_default="0", **options)


def _define_partial_index(name: str, *columns: str, condition: str) -> sa.Index:
    where = sa.text(condition)
    index = sa.Index(name, *columns, sqlite_where=where)

    # Giving `postgresql_where` now would import that dialect for every command on SQLite.
    @sa.event.listens_for(index, "before_create")
    def _set_condition(_: sa.Index, connection: sa.Connection, **__: Any) -> None:
        index.dialect_options[connection.dialect.name]["where"] = where

    return index


def _define_column_index(table: str, column: str, condition: str) -> sa.Index:
    return _define_partial_index(f"ix_{table}_{column}", column, condition=condition)


# Key-value metadata of the store. "secret" is random, and keys pseudonyms.
properties = sa.Table(
    "properties",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
)

patients = sa.Table(
    "patients",
    metadata,
    # What every table shows: the issued id, or ID@ISSUER if another issuer's patient had it first.
    # It never changes.
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("issued_id", sa.Text, nullable=False, index=True),
    _define_text("issuer"),
    _define_revision(default=clock_us),
    # The revision that the patient's summaries were made from.
    _define_revision("summary_revision", default=clock_us),
    _define_partial_index("ix_patients_stale", "revision", condition="revision > summary_revision"),
)


def _define_merged_id(name: str, *, nullable: bool = False) -> sa.Column[str]:
    parent = sa.ForeignKey("patients.id", ondelete="CASCADE")
    return sa.Column(name, sa.Text, parent, nullable=nullable, index=True)


# A person's statement that two patients are one. While it is active, `old_id` is an alias.
patient_merges = _define_table_with_id(
    "patient_merges",
    *map(_define_merged_id, ("old_id", "new_id")),
    # `new_id`, or the patient that it has since been merged into. NULL once the merge is undone.
    _define_merged_id("surviving_id", nullable=True),
    _define_timestamp("created_at"),
    _define_text("author"),
    sa.Column("undone_at", sa.Double),
    _define_text("undone_by"),
    # The name, birth date and sex of both. A later photograph that matches neither is a conflict.
    sa.Column("demographics", sa.JSON, nullable=False),
    # The name of `new_id`, by each name that `old_id` had.
    sa.Column("new_names", sa.JSON, nullable=False),
)

# A visit, like an eye, exists while some photograph or rejected file references it.
visits = _define_table_with_id(
    "visits",
    sa.Column(
        "patient_id", sa.Text, sa.ForeignKey("patients.id", ondelete="CASCADE"), nullable=False
    ),
    # What its photographs share: the date, or else the study UID, or else the import key.
    sa.Column("occasion", sa.Text, nullable=False, key="visit_key"),
    sa.Column("taken_on", sa.Date, key="acquisition_date"),
    # The acquisition date, or else the date in the import key.
    sa.Column("day", sa.Date, nullable=False, key="sort_date"),
    sa.UniqueConstraint("patient_id", "visit_key"),
    sa.Index(None, "patient_id", "sort_date"),
)

# One eye at one visit.
eyes = _define_table_with_id(
    "eyes",
    sa.Column("visit_id", Id, sa.ForeignKey("visits.id", ondelete="CASCADE"), nullable=False),
    # L or R. The visit's photographs of unknown laterality share a row in which it is empty.
    _define_text("side", key="laterality"),
    sa.UniqueConstraint("visit_id", "laterality"),
)

# The patient, name, eye and date cache the resolved metadata assertions, so that searches
# read one table. Only `add_photograph` and `resolve_metadata` write them.
photographs = _define_table_with_id(
    "photographs",
    # A hash of the bytes and of the patient, eye and date given with them.
    sa.Column("identity", sa.Text, nullable=False, unique=True),
    # Of its first file: run, submit, watch, dicom or upload.
    _define_text("source"),
    _define_timestamp("arrived_at", index=True),
    sa.Column("priority", sa.SmallInteger, nullable=False, server_default="0"),
    _define_text("patient_id", index=True),
    _define_text("patient_name"),
    _define_text("study_uid"),
    _define_text("sop_instance_uid", index=True),
    sa.Column("taken_on", sa.Date, key="acquisition_date"),
    _define_text("eye"),
    sa.Column("spacing_x_mm", sa.Double),
    sa.Column("spacing_y_mm", sa.Double),
    # An earlier photograph with the same UID. `prepare` merges the two if patient and image
    # agree, and otherwise fails this one as a conflict.
    sa.Column("conflicts_with", Id, sa.ForeignKey("photographs.id", ondelete="SET NULL")),
    # The disc location that a grader entered.
    sa.Column("hint_x_px", sa.Double, key="seed_x_px"),
    sa.Column("hint_y_px", sa.Double, key="seed_y_px"),
    _define_text("dicom_json"),
    # The modification date of its first file, and a hash of that file's directory or sender.
    _define_text("batch", key="import_key"),
    # NULL while no patient is known.
    sa.Column("eye_id", Id, index=True),
    *map(_define_text, ("site", "camera", "photographer")),
    sa.Column("iop_mmhg", sa.Double),
    sa.Index(None, "acquisition_date", "arrived_at"),
    sa.Index(None, "patient_name", "patient_id"),
    _define_column_index("photographs", "conflicts_with", "conflicts_with IS NOT NULL"),
)

# The metadata that each source asserts for a photograph. NULL means no assertion.
metadata_assertions = _define_table_with_id(
    "claims",
    _define_photograph_id(index=True),
    _define_timestamp("created_at"),
    # header, manifest or pattern, which are replaced when the file is ingested again; unrecorded,
    # for one of those in a store of 0.1.0; or person, which is append-only.
    sa.Column("source", sa.Text, nullable=False),
    _define_text("said_by", key="author"),
    sa.Column("patient_id", sa.Text, index=True),
    sa.Column("patient_name", sa.Text),
    sa.Column("eye", sa.Text),
    sa.Column("taken_on", sa.Date, key="acquisition_date"),
)

# One row for every input file. Of a photograph's files, all but the first are duplicates.
files = _define_table_with_id(
    "files",
    # A hash of the file's full path. NULL once another file has overwritten it.
    sa.Column("place", sa.Text, unique=True, key="path_hash"),
    _define_text("source"),
    # The input directory, the calling AE title, or the uploader.
    _define_text("origin"),
    # Relative to that directory, with forward slashes.
    _define_text("path", index=True),
    sa.Column("size_bytes", sa.BigInteger, nullable=False, server_default="0"),
    # NULL if it was never on disk, or could not be opened and so must be retried.
    sa.Column("mtime_ns", sa.BigInteger),
    _define_text("sha256"),
    # The size without trailing zero bytes, if it has many. They may be a black border, or the part
    # of a copy that is not yet written.
    sa.Column("written_bytes", sa.BigInteger),
    # A hash of its metadata from a manifest or name pattern, to detect a correction.
    _define_text("naming", key="metadata_hash"),
    _define_timestamp("arrived_at"),
    _define_photograph_id(nullable=True, index=True),
    # The remaining columns are for a rejected file, which has no photograph.
    sa.Column("status", sa.Text),
    _define_text("reason"),
    _define_text("patient_id"),
    _define_text("eye"),
    sa.Column("taken_on", sa.Date, key="acquisition_date"),
    sa.Column("eye_id", Id),
    # The patient that the file names, while that one is merged into `patient_id`.
    _define_text("merged_from"),
    _define_column_index("files", "status", "status IS NOT NULL"),
    _define_column_index("files", "eye_id", "eye_id IS NOT NULL"),
)

# The file's bytes, until the photograph is `measured` or they expire.
originals = sa.Table(
    "originals",
    metadata,
    _define_photograph_id(primary_key=True, autoincrement=False),
    sa.Column("size_bytes", sa.BigInteger, nullable=False),
    _define_timestamp("stored_at"),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# Pending jobs. A row is deleted in the transaction that stores the job's result,
# and its id is a fencing token: a worker whose row was deleted stores nothing.
jobs = _define_table_with_id(
    "work",
    _define_photograph_id(),
    # prepare, a method's name, or fusion. It is also the name of the queue.
    sa.Column("step", sa.Text, nullable=False),
    # Low numbers go first.
    sa.Column("priority", sa.SmallInteger, nullable=False, server_default="0"),
    sa.Column("attempts", sa.SmallInteger, nullable=False, server_default="0"),
    _define_timestamp("created_at"),
    sa.Column("started_at", sa.Double),
    sa.UniqueConstraint("photograph_id", "step"),
    sa.Index(None, "step", "priority", "photograph_id"),
)

# The output of `prepare`. The blobs come last, since SQLite reads a row from its start.
preparations = sa.Table(
    "preparations",
    metadata,
    _define_photograph_id(primary_key=True, autoincrement=False),
    sa.Column("width_px", sa.Integer, nullable=False),
    sa.Column("height_px", sa.Integer, nullable=False),
    _define_text("model_version"),
    sa.Column("signals", FeaturesType, nullable=False),
    # The crop's transform. NULL, like `detail_jpeg`, where there is no disc.
    sa.Column("origin_x_px", sa.Double),
    sa.Column("origin_y_px", sa.Double),
    sa.Column("scale", sa.Double),
    # Only for DICOM, to compare with a later image of the same UID.
    sa.Column("fingerprint", sa.LargeBinary),
    sa.Column("detail_jpeg", sa.LargeBinary),
    sa.Column("preview_jpeg", sa.LargeBinary, nullable=False),
    # NULL where `detail_jpeg` serves as the methods' crop. Otherwise a JPEG with the border
    # filled in.
    sa.Column("crop_picture", sa.LargeBinary),
)

# Append-only. Each method's newest row is the current one.
segmentations = _define_table_with_id(
    "results",
    _define_photograph_id(),
    sa.Column("method", sa.Text, nullable=False),
    _define_text("model_version"),
    _define_timestamp("created_at"),
    # The kind of error that stopped the method. NULL with no `disc` means that it found nothing.
    sa.Column("failure", sa.Text),
    sa.Column("confidence", sa.Double),
    sa.Column("signals", FeaturesType),
    sa.Column("disc", ContourType),
    sa.Column("cup", ContourType),
    sa.Index(None, "photograph_id", "method"),
    _define_column_index("results", "failure", "failure IS NOT NULL"),
)

# Supplied cup masks. Append-only; the newest is the current one.
cups = _define_table_with_id(
    "cups",
    _define_photograph_id(index=True),
    _define_text("sha256"),
    _define_timestamp("created_at"),
    # Why the mask cannot be a cup, where that shows from the mask alone.
    _define_text("refusal", key="rejection_reason"),
    sa.Column("width_px", sa.Integer),
    sa.Column("height_px", sa.Integer),
    sa.Column("outline", ContourType, key="contour"),
)

# The feature names of `evidence.vector`. The id is a hash of the names.
layouts = sa.Table(
    "layouts",
    metadata,
    sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("names", sa.JSON, nullable=False),
)

# The cascade's features for one set of segmentations, so that fusing again reads nothing else.
evidence = _define_table_with_id(
    "evidence",
    _define_photograph_id(index=True),
    sa.Column("layout_id", sa.BigInteger, nullable=False),
    # It was made from each method's newest result up to this id.
    sa.Column("newest_result_id", Id, nullable=False),
    # The supplied cup that was accepted, or why it was not.
    sa.Column("cup_id", Id),
    _define_text("cup_refusal", key="cup_rejection_reason"),
    # Little-endian float32.
    sa.Column("vector", sa.LargeBinary, nullable=False),
    _define_text("software_version", default=get_software_version),
)

policies = _define_table_with_id(
    "policies",
    sa.Column("sha256", sa.Text, nullable=False, unique=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("toml", sa.Text, nullable=False),
    _define_timestamp("created_at"),
)

# The newest row names the current policy. With no row, it is the shipped default.
policy_choices = _define_table_with_id(
    "policy_choices",
    sa.Column("policy_id", Id, sa.ForeignKey("policies.id"), nullable=False),
    _define_timestamp("created_at"),
)

# Append-only. A failure is a decision too, with neither policy nor evidence. Fusing again adds
# a row per photograph, so for speed it has only one full index and foreign key.
decisions = _define_table_with_id(
    "decisions",
    _define_photograph_id(index=True),
    _define_timestamp("created_at"),
    sa.Column("policy_id", Id),
    sa.Column("evidence_id", Id),
    # NULL unless a person decided.
    sa.Column("person", sa.Text),
    sa.Column("status", sa.Text, nullable=False),
    _define_text("reason"),
    sa.Column("method", sa.Text),
    sa.Column("confidence", sa.Double),
    sa.Column("doubt", sa.Double),
    sa.Column("cdr", sa.Double),
    sa.Column("cdr_low", sa.Double),
    sa.Column("cdr_high", sa.Double),
    # The contours' measurements, if they were computed with the decision. Otherwise NULL.
    sa.Column("measures", sa.JSON(none_as_null=True)),
    # Contours that a person drew. NULL means the method's disc and the evidence's cup.
    sa.Column("disc", ContourType),
    sa.Column("cup", ContourType),
    # True for a failure that may be no fault of the file, such as a crash, so a retry can help.
    sa.Column("is_retryable", sa.Boolean, nullable=False, server_default=sa.false()),
    # The rest is NULL unless a grader decided on the review page or through its API.
    sa.Column("grading_action", sa.Text),
    # A hash of the grader and the request, so that a repeated request is stored once.
    sa.Column("request_hash", sa.Text),
    # Both contours were drawn from scratch, for the random sample, blind to the program's.
    sa.Column("is_sampled", sa.Boolean),
    # Read only for a decision without evidence. `fuse` leaves it empty.
    _define_text("software_version", default=get_software_version),
    _define_column_index("decisions", "is_sampled", "is_sampled IS NOT NULL"),
)

# The pointer to each photograph's current decision. The other columns repeat that decision's,
# so that counts and the worklist read one narrow table.
current_decisions = sa.Table(
    "outcomes",
    metadata,
    _define_photograph_id(primary_key=True, autoincrement=False),
    sa.Column("decision_id", Id, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("method", sa.Text),
    # Rounded to whole per cent, so that `fuse` updates far fewer pages of the index.
    sa.Column("doubt", sa.Double, nullable=False, server_default="0"),
    sa.Column("by_person", sa.Boolean, nullable=False, server_default=sa.false()),
    # The photograph's revision. A decision that differs only in its policy does not advance it.
    _define_revision(),
    sa.Index(None, "status", "doubt", "photograph_id"),
)

# With half of each page free, PostgreSQL moves a pointer without writing to either index.
_SET_FILL_FACTOR = sa.DDL("ALTER TABLE outcomes SET (fillfactor = 50)")
sa.event.listen(
    current_decisions, "after_create", _SET_FILL_FACTOR.execute_if(dialect="postgresql")
)

# The part of `preparations` that a decision replaced, so that earlier contours can be restored.
# It is a separate table so that `preparations` keeps one row per photograph for every hot query.
earlier_crops = sa.Table(
    "earlier_crops",
    metadata,
    _define_dependent_key("decision_id", "decisions.id"),
    _define_text("model_version"),
    sa.Column("signals", FeaturesType, nullable=False),
    sa.Column("origin_x_px", sa.Double),
    sa.Column("origin_y_px", sa.Double),
    sa.Column("scale", sa.Double),
    sa.Column("detail_jpeg", sa.LargeBinary),
    sa.Column("crop_picture", sa.LargeBinary),
)

# A grader's drawing that is not yet a decision.
drafts = sa.Table(
    "drafts",
    metadata,
    _define_photograph_id(primary_key=True, autoincrement=False),
    # The grader's name, or a key of their session while they have given none.
    sa.Column("owner", sa.Text, primary_key=True),
    sa.Column("is_sampled", sa.Boolean, primary_key=True),
    sa.Column("method", sa.Text),
    sa.Column("disc", ContourType),
    sa.Column("cup", ContourType),
)

# The files on each person's list of uploads.
uploads = sa.Table(
    "uploads",
    metadata,
    _define_dependent_key("file_id", "files.id"),
    # As in `drafts`.
    sa.Column("owner", sa.Text, primary_key=True),
)

# Browsers that are logged in to the review page, and links that log one in.
sessions = sa.Table(
    "logins",
    metadata,
    # A hash of the key, which only the browser or the link holds.
    sa.Column("digest", sa.Text, primary_key=True),
    _define_text("person"),
    sa.Column("expires_at", sa.Double, nullable=False),
)

# Once a row exists, the review page admits only accounts.
accounts = sa.Table(
    "accounts",
    metadata,
    # The case-folded name, so that no two accounts differ only in letter case.
    sa.Column("name_key", sa.Text, primary_key=True),
    # A hash is empty if the account has no password, or no API token.
    *map(_define_text, ("name", "role", "password_hash", "token_hash")),
    sa.Column("is_disabled", sa.Boolean, nullable=False),
)

# Recent logins that have not succeeded, for unknown names too.
login_attempts = _define_table_with_id(
    "login_attempts",
    sa.Column("name_hash", sa.Text, nullable=False),
    _define_timestamp("created_at"),
)

# Append-only. `forget` removes the patient and the photograph through the foreign keys.
audit_entries = _define_table_with_id(
    "audit_entries",
    _define_timestamp("created_at"),
    _define_text("user_name", index=True),
    *map(_define_text, ("event", "detail")),
    sa.Column("patient_id", sa.Text, sa.ForeignKey("patients.id", ondelete="SET NULL"), index=True),
    sa.Column(
        "photograph_id", Id, sa.ForeignKey("photographs.id", ondelete="SET NULL"), index=True
    ),
)

# Each version of a photograph's result that was issued as DICOM objects. Append-only.
reports = sa.Table(
    "reports",
    metadata,
    _define_photograph_id(primary_key=True, autoincrement=False),
    # 1 for the first; each replaces all before it.
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("decision_id", Id, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False, default=now()),
    # Random, so that a store restored from a backup never gives one UID to two results.
    sa.Column("uid_seed", sa.Text, nullable=False),
    # As they were then; a person may correct the photograph's.
    sa.Column("patient_id", sa.Text, nullable=False),
    sa.Column("patient_name", sa.Text, nullable=False),
    sa.Column("eye", sa.Text, nullable=False),
    # The recommendation for the patient's visit at that time. Empty if there was no patient.
    _define_text("action"),
    _define_text("action_reason"),
    # The photograph's revision that the report was made from.
    _define_revision(),
)

# The delivery state of each photograph at each destination.
outbox = sa.Table(
    "outbox",
    metadata,
    _define_photograph_id(primary_key=True, autoincrement=False),
    # The destination's AE title, which stays when its address changes.
    sa.Column("destination", sa.Text, primary_key=True),
    # The report that it confirmed last. NULL before the first.
    sa.Column("report_number", sa.Integer),
    # When to send the current result. NULL while no delivery is pending.
    sa.Column("due_at", sa.Double),
    sa.Column("priority", sa.SmallInteger, nullable=False, server_default="0"),
    sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),
    # Why the last attempt failed. It names no patient.
    sa.Column("failure", sa.Text, nullable=False, server_default=""),
    _define_partial_index(
        "ix_outbox_due", "destination", "priority", "due_at", condition="due_at IS NOT NULL"
    ),
)

# Two photographs that are assigned to one eye, registered by their vessels.
registrations = sa.Table(
    "alignments",
    metadata,
    _define_photograph_id(primary_key=True, autoincrement=False),
    _define_dependent_key("other_id", "photographs.id"),
    # Of the crops that were registered. A row is invalid once either crop is replaced.
    sa.Column("crop_scale", sa.Double, nullable=False),
    sa.Column("other_crop_scale", sa.Double, nullable=False),
    # NULL if either image has too few keypoints.
    sa.Column("is_same_eye", sa.Boolean),
    # The six coefficients of the SVG matrix that maps the other's `detail_jpeg` onto this one's.
    sa.Column("matrix", sa.JSON(none_as_null=True)),
    sa.Index(None, "other_id"),
)

# Append-only. `domain.referrals.ReferralEvent` explains the columns.
referral_events = _define_table_with_id(
    "referral_events",
    sa.Column(
        "patient_id",
        sa.Text,
        sa.ForeignKey("patients.id", ondelete="CASCADE"),
        nullable=False,
        index=True,
    ),
    _define_timestamp("created_at", index=True),
    sa.Column("recorded_on", sa.Date, nullable=False),
    *map(_define_text, ("status", "author", "outcome", "reason", "note")),
    sa.Column("is_bulk", sa.Boolean, nullable=False),
    # The patient that it was recorded for, while that one is merged into `patient_id`.
    _define_text("merged_from"),
    # The merge that added this event. Undoing the merge deletes it.
    sa.Column("merge_id", Id),
)

# The photographs that an event's author had, as they were then.
referral_photographs = sa.Table(
    "referral_photographs",
    metadata,
    _define_dependent_key("event_id", "referral_events.id"),
    _define_photograph_id(primary_key=True, autoincrement=False, index=True),
    _define_text("eye"),
    sa.Column("cdr", sa.Double),
)


def _define_patient_id(**options: Any) -> sa.Column[str]:
    # Sorted by its bytes on both databases, as in the exported tables.
    text = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    parent = sa.ForeignKey("patients.id", ondelete="CASCADE")
    return sa.Column("patient_id", text, parent, nullable=False, **options)


def _define_summary_columns() -> list[sa.Column[Any]]:
    """Return the columns by which both summaries are filtered and sorted."""
    return [
        sa.Column("date", sa.Date),
        sa.Column("sort_date", sa.Date, nullable=False, index=True),
        sa.Column("visit_id", Id, nullable=False),
        # -1 if there is none, so that one index serves on both databases.
        sa.Column("largest_cdr", sa.Double, nullable=False, index=True),
    ]


def _define_action_columns() -> list[Any]:
    return [
        # Low values are the most urgent.
        sa.Column("sort_key", sa.Double, nullable=False),
        *(sa.Column(name, sa.Double) for name in ("cdr_right", "cdr_left")),
        _define_text("action", index=True),
        *map(_define_text, ("reason", "retake")),
        sa.Index(None, "sort_key", "visit_id"),
    ]


# The rows of patients.csv and of the review page's list, derived by `assess_patient`.
patient_summaries = sa.Table(
    "patient_summaries",
    metadata,
    _define_patient_id(primary_key=True),
    *_define_summary_columns(),
    *_define_action_columns(),
    # The highest `cdr_limit`, and the highest `min_margin`, that would refer the patient; or -1.
    sa.Column("max_referring_limit", sa.Double, nullable=False),
    sa.Column("referral_margin", sa.Double, nullable=False),
    _define_text("referral"),
    sa.Column("referral_date", sa.Date),
    sa.Column("next_due", sa.Date, index=True),
)

# Likewise the rows of visits.csv.
visit_summaries = sa.Table(
    "visit_summaries",
    metadata,
    _define_patient_id(primary_key=True),
    sa.Column("visit_index", sa.Integer, primary_key=True, autoincrement=False),
    *_define_summary_columns(),
    *_define_action_columns(),
)

# Likewise the rows of eyes.csv.
eye_summaries = sa.Table(
    "eye_summaries",
    metadata,
    _define_patient_id(primary_key=True),
    # The index among the patient's rows.
    sa.Column("sort_key", sa.Integer, primary_key=True, autoincrement=False),
    *_define_summary_columns(),
    # The photograph that represents the eye, or else the rejected file that does.
    sa.Column("photograph_id", Id),
    sa.Column("file_id", Id),
    sa.Column("photographs", sa.Integer, nullable=False),
    sa.Column("previous_date", sa.Date),
    *(sa.Column(name, sa.Double) for name in ("cdr", "cdr_low", "cdr_high", "other_eye_cdr")),
    *(sa.Column(name, sa.Double) for name in ("cdr_asymmetry", "previous_cdr", "cdr_change")),
    sa.Column("baseline_date", sa.Date),
    *(sa.Column(name, sa.Double) for name in ("baseline_cdr", "cdr_slope_per_year")),
    _define_text("flag", index=True),
    # The patient's, as of this visit and of what was recorded before the next.
    _define_text("action"),
    *map(_define_text, ("eye", "change", "status", "reviewed_by")),
    *map(_define_text, ("reason", "flag_reason", "change_reason")),
    sa.Column("iop_mmhg", sa.Double),
)

# One-way hashes by which an erased file is recognised.
tombstones = sa.Table("forgotten", metadata, sa.Column("digest", sa.Text, primary_key=True))

# PostgreSQL would otherwise try to compress every image, which triples the cost of storing it.
for _table in (originals, preparations):
    for _column in _table.columns:
        if isinstance(_column.type, sa.LargeBinary):
            _ddl = sa.DDL(f"ALTER TABLE {_table.name} ALTER {_column.name} SET STORAGE EXTERNAL")
            sa.event.listen(_table, "after_create", _ddl.execute_if(dialect="postgresql"))
