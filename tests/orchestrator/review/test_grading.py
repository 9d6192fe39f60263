"""A grader's decisions, and their propagation to exports, labels and the PACS."""

import csv
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest

from opticdisc.evaluation import datasets
from opticdisc.local.label_export import export_labels
from opticdisc.orchestrator.export.dicom import export_dicom
from opticdisc.orchestrator.rerun.fuse import apply_policy
from opticdisc.orchestrator.review.grading import GRADER_HALF_WIDTH
from opticdisc.orchestrator.screening.eyes import flag_photographs
from opticdisc.orchestrator.web import review_locks
from opticdisc.shared.decision.policy import load_policy, parse_policy
from opticdisc.shared.domain import geometry
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.images.cup_masks import read_mask
from opticdisc.shared.images.decode import read_photograph
from opticdisc.shared.store import policies, result_reader, schema, segmentations
from tests.helpers import dicom_files, dicom_peers, local, photographs
from tests.helpers.review import (
    add_case,
    create_client,
    create_grader_client,
    get_current_result,
    post_action,
)

CENTRE_XY_PX = photographs.get_disc_xy_px(0)


def make_circle(radius_px, shift_px=0):
    return geometry.make_ellipse(CENTRE_XY_PX + shift_px, radius_px).tolist()


def get_history(client):
    return client.get("/api/photographs/1/history").json()


def test_approval_preserves_measurements_and_records_author_and_time(store):
    before = get_current_result(store, add_case(store, 0))
    post_action(create_grader_client(store, "Ana B"), 1)
    after = get_current_result(store, 1)
    assert (after.status, after.reason, after.person) == ("measured", "", "Ana B")
    assert after.decided_at >= before.decided_at
    for name in ("cdr", "cdr_low", "cdr_high", "method", "model_version", "cup_source"):
        assert getattr(after, name) == getattr(before, name)
    assert np.array_equal(after.disc, before.disc)


def test_new_calibration_preserves_the_flag_of_an_accepted_cup_but_not_a_manual_one(store):
    ids = [add_case(store, seed, cdr=0.55, patient_id=f"P{seed}", eye="R") for seed in (0, 1)]
    post_action(create_grader_client(store, "ana"), ids[0])
    post_action(
        create_grader_client(store, "ana"), ids[1], disc=make_circle(40), cup=make_circle(22)
    )
    policy = parse_policy("habit = {cup_slope = 0.7}\nflags = {cdr_limit = 0.49}")
    with store.read() as connection:
        flags = flag_photographs(connection, policy, ids)
        strict_flags = flag_photographs(connection, policy.replace_cdr_limit(0.3), ids)
    assert [flags[id_].flag for id_ in ids] == ["below_limit", "above_limit"]
    assert "accepted it as 0.55" in strict_flags[ids[0]].reason
    assert get_current_result(store, ids[0]).cdr == 0.55


def test_manual_contours_store_the_previewed_cdr_and_persist_through_fusion_and_export(
    store, tmp_path
):
    add_case(store, 0, patient_id="P1", eye="R")
    client, manual = (
        create_grader_client(store, "ana"),
        {"disc": make_circle(40), "cup": make_circle(34)},
    )

    preview = post_action(client, 1, "preview", **manual).json()
    assert not get_current_result(store, 1).person
    post_action(client, 1, **manual)
    apply_policy(store, load_policy("paper"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPTICDISC_DATABASE_URL", store.url)
        local.run_cli("export", "--out", tmp_path / "out")

    assert get_current_result(store, 1).cdr == preview["cdr"] == pytest.approx(0.85, abs=1e-4)
    assert preview["cdr_low"] == pytest.approx(0.85 - GRADER_HALF_WIDTH, abs=1e-4)
    (row,) = local.read_results_csv(tmp_path / "out")
    assert (row["cdr"], row["method"], row["reviewed_by"]) == ("0.85", "person", "ana")
    mask = read_mask((tmp_path / "out" / row["mask"]).read_bytes())
    assert (mask == 255).sum() == pytest.approx(np.pi * 34**2, rel=0.02)
    with (tmp_path / "out" / "eyes.csv").open(newline="") as file:
        assert [(eye["cdr"], eye["flag"]) for eye in csv.DictReader(file)] == [
            ("0.85", preview["flag"])
        ]


def test_decisions_are_cumulative_and_rejection_can_be_undone(sqlite_store):
    add_case(sqlite_store, 0)
    client = create_client(sqlite_store)
    with sqlite_store.read() as connection:
        discs = {
            name: row.disc
            for name, row in segmentations.get_latest_segmentations(connection, [1])[1].items()
        }

    post_action(client, 1, cup=make_circle(20))
    post_action(client, 1, disc=make_circle(50))
    assert post_action(client, 1).json()["cdr"] == 0.4
    chosen = post_action(client, 1, method="eht").json()
    assert (chosen["method"], chosen["cup_source"]) == ("eht", "person")
    assert chosen["cdr"] == pytest.approx(40 / geometry.get_height_px(discs["eht"]), abs=1e-4)
    rejected = post_action(client, 1, status="ungradable").json()
    assert (rejected["cdr"], rejected["disc"], rejected["flag"]) == (None, None, "not_assessed")
    assert post_action(client, 1).status_code == 422
    assert post_action(client, 1, method="asm").json()["cdr"] is not None
    assert np.array_equal(get_current_result(sqlite_store, 1).disc, discs["asm"])


def test_one_concurrent_decision_succeeds_and_the_others_conflict(store):
    body = {"decision_id": get_current_result(store, add_case(store, 0)).decision_id}
    clients = [create_grader_client(store, f"grader{index}") for index in range(4)]

    with ThreadPoolExecutor(4) as pool:
        responses = list(
            pool.map(lambda client: client.post("/api/photographs/1/decision", json=body), clients)
        )

    assert sorted(response.status_code for response in responses) == [200, 409, 409, 409]
    winner = get_current_result(store, 1).person
    assert all(winner in response.text for response in responses)
    with store.read() as connection:
        assert [
            entry.person for entry in result_reader.list_history(connection, 1) if entry.person
        ] == [winner]


def test_retried_request_is_idempotent(store):
    body = {
        "decision_id": get_current_result(store, add_case(store, 0)).decision_id,
        "cup": make_circle(20),
    }
    ana, url = create_grader_client(store, "ana"), "/api/photographs/1/decision"

    with ThreadPoolExecutor(3) as pool:
        responses = list(pool.map(lambda _: ana.post(url, json=body), range(3)))

    assert [response.status_code for response in responses] == [200] * 3
    assert [entry["decided_by"] for entry in get_history(ana)] == ["ana", "", ""]
    assert "in your name" in ana.post(url, json=body | {"cup": make_circle(21)}).text
    post_action(create_grader_client(store, "ben"), 1)
    assert "Yours was saved, but ben" in ana.post(url, json=body).text


def test_concurrent_graders_get_different_photographs_until_their_locks_expire(
    sqlite_store, monkeypatch
):
    ids = [add_case(sqlite_store, seed, doubt=0.9 - seed / 10) for seed in range(3)]
    client, now_s = create_client(sqlite_store), [0]
    monkeypatch.setattr(review_locks, "time", SimpleNamespace(monotonic=lambda: now_s[0]))

    def get_next_id(name):
        response = client.get("/next", headers={"X-Grader": name}, follow_redirects=False)
        return int(re.match(r"/photographs/(\d+)|", response.headers["location"])[1] or 0)

    with ThreadPoolExecutor(3) as pool:
        graders_by_id = dict(zip(pool.map(get_next_id, "abc"), "abc", strict=True))
    assert (sorted(graders_by_id), get_next_id("d")) == (ids, 0)

    now_s[0] = review_locks.LOCK_TTL_S - 1
    client.post("/api/page/photographs/1/hold?tab=1", headers={"X-Grader": graders_by_id[1]})
    now_s[0] += 2
    assert get_next_id("d") == 2
    client.post("/api/page/photographs/1/release?tab=1", headers={"X-Grader": graders_by_id[1]})
    assert get_next_id("e") == 1


def test_contours_replaced_by_a_manual_location_are_restored_with_their_crop(store):
    local.ingest_contents(store, photographs.make_jpeg())
    local.run_pending_jobs(store)
    client, automatic = create_grader_client(store, "ana"), get_current_result(store, 1)
    manual = post_action(client, 1, disc=make_circle(40), cup=make_circle(24)).json()
    detail_jpeg = client.get("/photographs/1/detail.jpg").content
    for y_px in (150, 480):
        post_action(client, 1, "disc", x_px=380, y_px=y_px)
    assert client.get("/photographs/1/detail.jpg").content != detail_jpeg
    clicks = [entry["what"] for entry in get_history(client) if not entry["can_be_restored"]]
    assert ["preview" in description for description in clicks] == [True, True]

    restored = post_action(client, 1, restore=manual["decision_id"]).json()

    for name in ("cdr", "cdr_low", "disc", "disc_x_px"):
        assert restored[name] == manual[name]
    assert np.allclose(restored["cup"], manual["cup"], atol=0.01)
    assert client.get("/photographs/1/detail.jpg").content == detail_jpeg
    post_action(client, 1, restore=automatic.decision_id)
    assert (get_current_result(store, 1).cdr, get_current_result(store, 1).cup_source) == (
        automatic.cdr,
        "net",
    )
    assert get_history(client)[0]["what"].endswith("disc and NET's cup")
    assert post_action(client, 1, restore=10**6).status_code == 422


def test_cup_is_clipped_to_the_disc(sqlite_store):
    client = create_client(sqlite_store)
    post_action(client, add_case(sqlite_store, 0), disc=make_circle(30), cup=make_circle(36))
    assert post_action(client, 1, disc=make_circle(50)).json()["cdr"] == pytest.approx(
        0.6, abs=0.005
    )


def test_image_edge_may_crop_the_disc_horizontally_but_not_vertically(sqlite_store):
    add_case(sqlite_store, 0)
    x_px, y_px = map(int, CENTRE_XY_PX)
    for size_px, status in (((x_px + 25, 640), 200), ((640, y_px + 25), 422)):
        with sqlite_store.write() as connection:
            size = dict(zip(("width_px", "height_px"), size_px, strict=True))
            connection.execute(schema.preparations.update(), size)
        response = post_action(create_client(sqlite_store), 1)
        assert (response.status_code, "cuts off" in response.text) == (status, status == 422)


def test_preview_returns_the_resulting_flags_of_both_eyes(sqlite_store):
    policies.activate_policy(
        sqlite_store, parse_policy("flags = {cdr_limit = 0.9, asymmetry_limit = 0.2}")
    )
    larger = add_case(sqlite_store, 1, "measured", cdr=0.7, patient_id="P1", eye="L")
    smaller = add_case(sqlite_store, 0, cdr=0.2, patient_id="P1", eye="R")
    client = create_client(sqlite_store)

    preview = post_action(client, smaller, "preview").json()

    assert post_action(client, smaller).json()["flag"] == preview["flag"] == "below_limit"
    other = client.get(f"/api/photographs/{larger}").json()
    assert other["flag"] == preview["other_eye_flag"] == "above_limit"


def test_sample_order_is_stable_and_only_its_contours_are_marked_sampled(store, tmp_path):
    statuses = ["review", "measured", "measured", "review", "measured", "ungradable"]
    for seed, status in enumerate(statuses):
        add_case(store, seed, status, doubt=seed / 10, patient_id="SECRET")
    client = create_client(store)

    def list_sample_ids(**query):
        page = client.get("/api/photographs", params={"status": "sample", **query}).json()
        return [entry["photograph_id"] for entry in page["results"]]

    def submit_contours(id_, **body):
        centre = photographs.get_disc_xy_px(id_ - 1)
        disc, cup = (geometry.make_ellipse(centre, px).tolist() for px in (40, 20))
        return post_action(client, id_, disc=disc, cup=cup, **body)

    first, second, third, *rest = order = list_sample_ids()
    assert sorted(order) == [1, 2, 3, 4, 5] != order
    assert list_sample_ids(flag="above_limit") == order
    assert post_action(client, first, sampled=True).status_code == 422
    submit_contours(first, sampled=True), post_action(client, first)
    submit_contours(second, sampled=True), submit_contours(second)
    submit_contours(third)

    assert list_sample_ids() == [second, third, *rest]
    export_labels(store, tmp_path)
    labels = datasets.read_set(tmp_path / "labels", "all")
    assert sorted(label.is_sampled for label in labels) == [False, False, True]
    (patient,) = {label.patient for label in labels}
    assert patient.startswith("patient-")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"method": "nonsense"}, "no such outline"),
        ({"disc": make_circle(200)}, "leaves the enlarged view"),
        ({"cup": make_circle(0.5)}, "too small"),
        ({"cup": make_circle(10, shift_px=45)}, "mostly outside the disc"),
        ({"cup": make_circle(20)[::2] + make_circle(20)[1::2]}, "crosses itself"),
        ({"cup": make_circle(20)[:3]}, "at least 8"),
        ({"cup": [["NaN", 1]] * 8}, "finite"),
        ({"dsic": make_circle(40)}, "dsic"),
    ],
)
def test_invalid_contour_is_rejected_with_the_cause(sqlite_store, change, cause):
    add_case(sqlite_store, 0)
    response = post_action(create_client(sqlite_store), 1, **change)
    assert (response.status_code, cause in response.json()["detail"]) == (422, True)
    assert not get_current_result(sqlite_store, 1).person


def test_manual_cdr_is_exported_as_dicom(sqlite_store, tmp_path):
    local.ingest_contents(sqlite_store, dicom_files.make_jpeg_dicom())
    local.run_pending_jobs(sqlite_store)
    post_action(create_client(sqlite_store), 1, disc=make_circle(40), cup=make_circle(30))

    export_dicom(sqlite_store, tmp_path)

    datasets_by_modality = {
        dataset.Modality: dataset for dataset in map(pydicom.dcmread, tmp_path.glob("dicom/*/*"))
    }
    assert dicom_peers.get_reported_cdr(datasets_by_modality["SR"]) == pytest.approx(0.75)
    assert datasets_by_modality["SEG"].pixel_array[0].sum() == pytest.approx(
        np.pi * 40**2, rel=0.02
    )


@pytest.mark.parametrize("is_file_replaced", [False, True])
def test_manual_disc_location_works_after_the_original_is_deleted(
    store, tmp_path, is_file_replaced
):
    (path,) = photographs.write_photographs(tmp_path / "in", 1, size_px=1000)
    local.ingest_contents(store, path.read_bytes())
    local.run_pending_jobs(store)
    client = create_grader_client(store, "ana")
    post_action(client, 1)
    with store.write() as connection:
        assert not connection.execute(schema.originals.select()).first()
        on_disk = {"source": "run", "origin": str(path.parent), "path": path.name}
        connection.execute(schema.files.update(), on_disk)
    if is_file_replaced:
        path.write_bytes(photographs.make_jpeg(1))
    x_px, y_px = photographs.get_disc_xy_px(0, 1000)
    assert post_action(client, 1, "disc", x_px=1000, y_px=y_px).status_code == 422

    post_action(client, 1, "disc", x_px=x_px, y_px=y_px)

    with store.read() as connection:
        *_, manual_location, result = result_reader.list_history(connection, 1)
    assert (manual_location.person, "preview" in manual_location.reason) == (
        "ana",
        is_file_replaced,
    )
    assert (result.status, result.person, result.width_px) == ("review", "", 1000)
    assert geometry.contains_point(result.disc, (x_px, y_px))


def test_approved_contours_are_exported_as_an_anonymous_dataset(sqlite_store, tmp_path):
    patient_tags = {"PatientID": "SECRET-ID", "PatientName": "SECRET^NAME"}
    rgb = photographs.make_photograph(0)
    # A narrower field, with white text in the border beside the disc.
    rgb[np.hypot(*(np.mgrid[:640, :640] - 320)) > 275] = 0
    rgb[240:360:6, 25:34] = 255
    local.ingest_contents(sqlite_store, dicom_files.make_jpeg_dicom(rgb=rgb, **patient_tags))
    local.run_pending_jobs(sqlite_store)
    _, rejected = (add_case(sqlite_store, seed) for seed in (1, 2))
    client = create_grader_client(sqlite_store, "SECRET-GRADER")
    post_action(client, 1, disc=make_circle(40), cup=make_circle(24))
    detail_jpeg = client.get("/photographs/1/detail.jpg").content
    post_action(client, rejected)
    export_labels(sqlite_store, tmp_path)
    post_action(client, rejected, status="ungradable")

    local.run_cli("export", "--out", tmp_path, "--labels")

    (label,) = datasets.read_set(tmp_path / "labels", "all")
    photograph, reference = datasets.load_photograph(label)
    height_px = geometry.get_height_px(reference.disc)
    assert geometry.get_height_px(reference.cup) / height_px == pytest.approx(0.6, abs=0.01)
    red_and_green = photograph.rgb[..., :2].mean(axis=2)
    in_cup = geometry.fill_contour(reference.cup, red_and_green.shape)
    assert red_and_green[in_cup].mean() > 1.15 * red_and_green[~in_cup].mean()
    assert photograph.rgb[..., 2].max() < 220 < read_photograph(detail_jpeg).rgb[..., 2].max()
    paths = [path for path in (tmp_path / "labels").rglob("*") if path.is_file()]
    assert len(paths) == 3
    assert not any(b"SECRET" in path.read_bytes() + bytes(path) for path in paths)


def test_accepted_automatic_cup_is_not_exported_as_a_label(sqlite_store, tmp_path):
    post_action(create_client(sqlite_store), add_case(sqlite_store, 0))
    export_labels(sqlite_store, tmp_path)
    (label,) = datasets.read_set(tmp_path / "labels", "all")
    _, reference = datasets.load_photograph(label)
    assert reference.disc is not None
    assert reference.cup is None


def test_label_export_does_not_overwrite_another_dataset(sqlite_store, tmp_path):
    photographs.write_photographs(tmp_path / "labels" / "images", 1)
    with pytest.raises(OpticDiscError, match="another labelled set"):
        export_labels(sqlite_store, tmp_path)
