"""An image whose detected laterality differs from its label."""

from opticdisc.shared.store import schema
from tests.helpers import factories
from tests.helpers.review import add_case, create_client


def test_a_laterality_mismatch_is_reported_and_the_label_is_kept(sqlite_store):
    ids = [add_case(sqlite_store, seed, eye=eye) for seed, eye in enumerate("RL")]
    with sqlite_store.write() as connection:
        connection.execute(schema.preparations.update().values(signals={"macula_x": 1.0}))

    rows = factories.read_result_rows(sqlite_store)
    pages = [create_client(sqlite_store).get(f"/photographs/{id_}").text for id_ in ids]

    assert [(rows[id_]["eye"], rows[id_]["eye_seen"]) for id_ in ids] == [("R", "L"), ("L", "L")]
    assert [bool(rows[id_]["note"]) for id_ in ids] == [True, False]
    assert ["but looks like a left" in page for page in pages] == [True, False]
    assert rows[ids[0]]["rim_temporal_px"] == rows[ids[0]]["rim_right_px"]
