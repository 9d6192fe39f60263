"""Convert the crops and the fovea positions of photographs that release 0.1.0 prepared.

Their crops are raw pixels, and become lossless JPEG. Release 0.2.0 located their foveas during
`reprocess` and stored them in the results of `net`; those move to the preparation.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import imagecodecs
import numpy as np
import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

_PAGE_ROWS = 200
_CROP_SHAPE = (192, 192, 3)
# From the key in a result's signals to the key in a preparation's.
_MOVED_KEYS = {
    "preview_macula_x": "macula_x",
    "fovea_x_px": "fovea_x_px",
    "fovea_y_px": "fovea_y_px",
}


def _define_table(name: str, *id_columns: str) -> sa.TableClause:
    """The first of `id_columns` is the primary key. Not every table has both data columns."""
    data_columns = sa.column("signals", sa.JSON), sa.column("crop_picture", sa.LargeBinary)
    return sa.table(name, *(sa.column(id_, sa.BigInteger) for id_ in id_columns), *data_columns)


_preparations = _define_table("preparations", "photograph_id")
_earlier_crops = _define_table("earlier_crops", "decision_id")
_results = _define_table("results", "id", "photograph_id")
_decisions = _define_table("decisions", "id", "photograph_id")


def upgrade() -> None:
    _encode_raw_crops(_preparations)
    _encode_raw_crops(_earlier_crops)
    _move_fovea_signals()


def _iterate_pages(query: sa.Select) -> Iterator[Sequence[sa.Row]]:
    """Yield the rows of `query` in descending order of its first column."""
    key = query.selected_columns[0]
    page_query = query = query.order_by(key.desc()).limit(_PAGE_ROWS)
    while rows := op.get_bind().execute(page_query).all():
        yield rows
        page_query = query.where(key < rows[-1][0])


def _update_column(table: sa.TableClause, column: str, values_by_id: Mapping[int, object]) -> None:
    if values_by_id:
        rows = [{"row_id": id_, column: value} for id_, value in values_by_id.items()]
        op.get_bind().execute(table.update().where(table.c[0] == sa.bindparam("row_id")), rows)


def _encode_raw_crops(table: sa.TableClause) -> None:
    is_raw = sa.func.length(table.c.crop_picture) == math.prod(_CROP_SHAPE)
    for rows in _iterate_pages(sa.select(table.c[0], table.c.crop_picture).where(is_raw)):
        _update_column(table, "crop_picture", {id_: _encode_lossless(raw) for id_, raw in rows})


def _encode_lossless(pixels: bytes) -> bytes:
    rgb = np.frombuffer(pixels, np.uint8).reshape(_CROP_SHAPE)
    return bytes(imagecodecs.jpeg8_encode(rgb, lossless=True, outcolorspace="RGB"))


def _move_fovea_signals() -> None:
    """The newest result of a photograph wins, and a crop that has its own fovea keeps it."""
    has_fovea = sa.cast(_results.c.signals, sa.Text).contains("preview_macula_x")
    results = sa.select(*_results.c["id", "photograph_id", "signals"]).where(has_fovea)
    for rows in _iterate_pages(results):
        moved = {
            photograph_id: {
                new: signals.pop(old) for old, new in _MOVED_KEYS.items() if old in signals
            }
            for _, photograph_id, signals in reversed(rows)
        }
        _update_column(_results, "signals", {row.id: row.signals for row in rows})
        for table, owner, join_condition in (
            (_preparations, _preparations.c.photograph_id, sa.true()),
            (_earlier_crops, _decisions.c.photograph_id, _decisions.c.id == _earlier_crops.c[0]),
        ):
            crops = sa.select(table.c[0], owner, table.c.signals)
            crops = crops.where(owner.in_(list(moved)), join_condition)
            merged = {
                id_: signals | moved[photograph_id]
                for id_, photograph_id, signals in op.get_bind().execute(crops)
                if "macula_x" not in signals
            }
            _update_column(table, "signals", merged)
