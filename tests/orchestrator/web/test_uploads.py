"""Uploads: their metadata, and the handling of failures."""

import pytest

from opticdisc.orchestrator.intake.incoming import RUN, IncomingFile
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import decisions
from opticdisc.shared.store.photographs import list_assertions
from tests.helpers import local, photographs, review


def post_file(client, data, name="a.jpg", **form):
    return client.post("/api/files", files={"file": (name, data)}, data=form)


def get_metadata(response):
    return [response.json()["result"][name] for name in ("patient_id", "eye", "date")]


def test_uploads_use_the_stores_pattern_and_manifest_unless_the_form_overrides_them(
    sqlite_store, tmp_path
):
    manifest = tmp_path / "list.csv"
    manifest.write_text("file,patient_id,eye,date\nmonday/b.jpg,P2,R,2025-03-04\n")
    Intake(sqlite_store, Settings(), MetadataResolver(r"(?P<patient>P\d)_(?P<eye>[LR])", manifest))
    client = review.create_grader_client(sqlite_store, "Ana")
    names = ["P1_L.jpg", "dropped/monday/b.jpg"]

    resolved = [
        post_file(client, photographs.make_jpeg(seed), name) for seed, name in enumerate(names)
    ]
    overridden = post_file(
        client, photographs.make_jpeg(2), names[1], patient_id="P3", date="20240304"
    )

    assert list(map(get_metadata, resolved)) == [["P1", "L", None], ["P2", "R", "2025-03-04"]]
    assert get_metadata(overridden) == ["P3", "", "2024-03-04"]
    with sqlite_store.read() as connection:
        assertions = [list_assertions(connection, photograph_id)[0] for photograph_id in (1, 2, 3)]
    assert [assertion.source for assertion in assertions] == ["pattern", "manifest", "person"]
    assert assertions[2].author == "Ana"


def test_a_file_from_a_run_is_a_duplicate_under_any_name(store):
    incoming = IncomingFile.from_bytes(
        photographs.make_jpeg(), source=RUN, origin="/in", path="P1_L.jpg"
    )
    Intake(store, Settings(), MetadataResolver(r"(?P<patient>P\d)_(?P<eye>[LR])")).ingest_files(
        [incoming]
    )
    response = post_file(review.create_client(store), photographs.make_jpeg(), "copy.jpg")
    assert (response.json()["duplicate_of"], get_metadata(response)) == (
        "P1_L.jpg",
        ["P1", "L", None],
    )


def test_a_failure_is_listed_first_until_it_is_replaced_or_dismissed(store):
    ana, ben = (review.create_grader_client(store, name) for name in ("Ana", "Ben"))
    complete_jpeg = photographs.make_jpeg()
    post_file(ana, complete_jpeg[:3000], "cut.jpg", patient_id="P1")
    empty = post_file(ana, b"", "empty.jpg", patient_id="P1").json()["file_id"]
    valid_id = post_file(ana, photographs.make_jpeg(1), "cut.jpg", patient_id="P2").json()[
        "file_id"
    ]

    def list_uploads(client=ana):
        return [upload["result"]["file"] for upload in client.get("/api/files").json()["files"]]

    assert (list_uploads(), list_uploads(ben)) == (["empty.jpg", "cut.jpg", "cut.jpg"], [])
    assert ana.get("/api/files").json()["totals"]["failed"] == 2
    assert ben.post(f"/api/files/{valid_id}/dismiss").status_code == 422
    ana.post("/api/files/clear")
    assert list_uploads() == ["empty.jpg", "cut.jpg"]

    post_file(ana, complete_jpeg, "cut.jpg", patient_id="P1")
    assert f'data-dismiss="{empty}"' in ben.get("/?status=failed").text
    ben.post(f"/api/files/{empty}/dismiss")

    assert list_uploads() == ["cut.jpg"]
    assert [file.result.cdr is not None for file in local.list_file_results(store)] == [True, True]


def test_a_crash_is_retried_and_a_rejected_file_must_be_resent(sqlite_store):
    crashed, empty = local.ingest_contents(sqlite_store, photographs.make_jpeg(), b"")
    with sqlite_store.write() as connection:
        decisions.save_decisions(
            connection, [PhotographResult.from_crash(crashed.photograph_id, "prepare", "Error")]
        )
    client = review.create_client(sqlite_store)
    assert client.post(f"/api/files/{crashed.file_id}/retry").json()["result"]["cdr"]
    assert "Send it again" in client.post(f"/api/files/{empty.file_id}/retry").text


@pytest.mark.parametrize(
    ("query", "form", "cause"),
    [
        ("?patient_id=P1", {}, "patient_id: there is no such query parameter"),
        ("", {"patient": "P1"}, "patient: there is no such form field"),
        ("", {"date": "2025-02-30"}, "date"),
        ("", {"date": "2999-01-01"}, "date"),
        ("", {"date": "0025-03-04"}, "date"),
        ("", {"eye": "both"}, "eye"),
    ],
)
def test_an_upload_with_unknown_or_invalid_fields_is_rejected(sqlite_store, query, form, cause):
    client = review.create_client(sqlite_store)
    response = client.post(f"/api/files{query}", files={"file": ("a.jpg", b"x")}, data=form)
    assert (response.status_code, cause in response.text) == (422, True)
    assert not local.list_file_results(sqlite_store)
