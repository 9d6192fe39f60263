"""A store of 0.1.0 gains its patients, visits, eyes and metadata assertions."""

import gzip
import hashlib
import json
from datetime import date

import sqlalchemy as sa

from opticdisc.orchestrator.intake.incoming import RUN, IncomingFile
from opticdisc.orchestrator.intake.parsed_file import ParsedFile
from opticdisc.orchestrator.rerun.policy_names import format_versioned_name
from opticdisc.shared.decision.policy import load_policy
from opticdisc.shared.header import Header
from opticdisc.shared.store import patients, photographs, policies, schema
from opticdisc.shared.store.database import Store, get_run_store_url, open_store
from tests.helpers.factories import count_rows
from tests.helpers.local import list_file_results, run_cli
from tests.shared.store.test_store import RELEASES, upgraded_to

MAY = date(2025, 5, 1)


def add_legacy_photograph(connection, path, header, **corrected):
    """Add a photograph as 0.1.0 did, with what `correct` then wrote over it."""
    file = IncomingFile(source=RUN, origin="/in", path=path, path_hash=path, mtime_ns=10**18)
    sha256 = hashlib.sha256(path.encode()).hexdigest()
    parsed = ParsedFile(incoming=file, sha256=sha256, metadata_hash="", header=header)
    values = {
        name: getattr(header, name) for name in (*photographs.METADATA_FIELDS, "dicom_json")
    } | corrected
    row = {schema.photographs.c[key].name: value for key, value in values.items()}
    row |= {"identity": parsed.identity, "arrived_at": 0}
    types = {schema.photographs.c.acquisition_date.name: sa.Date()}
    table = sa.table("photographs", *(sa.column(x, types.get(x)) for x in ("id", *row)))
    owner = connection.scalar(table.insert().values(row).returning(table.c.id))
    row = {name: getattr(file, name) for name in ("origin", "path", "mtime_ns")}
    row[schema.files.c.path_hash.name] = file.path_hash
    row |= {"sha256": sha256, "photograph_id": owner, "arrived_at": 0}
    connection.execute(sa.table("files", *map(sa.column, row)).insert().values(row))
    return parsed


def make_issuer_header(issuer):
    attributes = {"PatientID": "7", "IssuerOfPatientID": issuer, "PatientName": f"Of^{issuer}"}
    metadata = {
        "patient_id": "7",
        "patient_name": f"Of^{issuer}",
        "eye": "L",
        "acquisition_date": MAY,
    }
    return Header(**metadata, dicom_json=json.dumps(attributes))


def test_patients_visits_and_corrections_are_recovered(database_url):
    upgraded_to(database_url, "0002")
    with Store(database_url) as store, store.write() as connection:
        march = add_legacy_photograph(connection, "march/r", Header(patient_id="P", eye="R"))
        add_legacy_photograph(connection, "march/l", Header(patient_id="P", eye="L"))
        add_legacy_photograph(connection, "september/l", Header(patient_id="P", eye="L"))
        add_legacy_photograph(connection, "a", make_issuer_header("A"))
        add_legacy_photograph(connection, "b", make_issuer_header("B"), patient_id="7@B")
        add_legacy_photograph(
            connection, "eye", Header(patient_id="Q", eye="L", acquisition_date=MAY), eye="R"
        )
        add_legacy_photograph(
            connection, "whose", Header(patient_id="WRONG", eye="L"), patient_id="RIGHT"
        )
        add_legacy_photograph(
            connection, "misfiled", make_issuer_header("A"), patient_id="Q", patient_name=""
        )

    with open_store(database_url, upgrade=True) as store:
        before = list_file_results(store)
        with store.write() as connection:
            by_people = [
                {name for name in photographs.METADATA_FIELDS if getattr(claim, name) is not None}
                for id_ in range(1, 9)
                for claim in photographs.list_assertions(connection, id_)
                if claim.source == photographs.PERSON
            ]
            for id_ in range(1, 9):
                photographs.resolve_metadata(connection, id_)
            assert [patients.register_patient(connection, "7", issuer) for issuer in "AB"] == [
                "7",
                "7@B",
            ]
            batches = connection.scalars(sa.select(schema.photographs.c.import_key).filter_by(id=1))
            assert batches.one() == march.import_key
            new_visit = {
                "laterality": "L",
                "acquisition_date": MAY,
                "study_uid": "",
                "import_key": "",
            }
            assert patients.get_or_create_eye(connection, "P", **new_visit) == 9
        assert list_file_results(store) == before

    assert [file.result.visit_id for file in before] == [1, 1, 2, 3, 4, 5, 6, 5]
    assert by_people == [{"eye"}, {"patient_id", "eye"}, {"patient_id", "patient_name"}]


def test_a_policy_that_a_release_stored_is_no_reason_to_fuse_again(tmp_path):
    (tmp_path / "opticdisc.db").write_bytes(gzip.decompress(RELEASES[0].read_bytes()))
    with open_store(get_run_store_url(tmp_path), upgrade=True) as store:
        stored = next(
            item for item in policies.list_stored_policies(store) if item.policy.name == "default"
        )
        decisions = count_rows(store, schema.decisions)
        # It was set to the shipped default of its day, and now follows today's.
        assert policies.get_active_policy(store) == load_policy("default") != stored.policy

        output = run_cli(
            "fuse", "--run", tmp_path, "--policy", format_versioned_name(stored.policy)
        )

        assert "No decision is left to make again" in output
        assert count_rows(store, schema.decisions) == decisions


def test_a_rejected_file_joins_its_patients_visit(database_url):
    upgraded_to(database_url, "0002")
    insert = sa.text(
        "INSERT INTO files (arrived_at, status, patient_id, eye, taken_on)"
        " VALUES (0, 'failed', :patient_id, 'R', '2025-05-01')"
    )
    with Store(database_url) as store, store.write() as connection:
        add_legacy_photograph(
            connection, "left", Header(patient_id="P", eye="L", acquisition_date=MAY)
        )
        add_legacy_photograph(connection, "of nobody", Header())
        connection.execute(insert, [{"patient_id": x} for x in ("P", "", "Q")])

    with open_store(database_url, upgrade=True) as store:
        assert [file.result.visit_id for file in list_file_results(store)] == [1, None, 1, None, 2]
