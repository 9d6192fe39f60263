"""The photographs that have no patient, and so are in no summary."""

import sqlalchemy as sa

from opticdisc.shared.store.database import Connection
from opticdisc.shared.store.schema import photographs

_IS_UNASSIGNED = photographs.c.patient_id == ""


def count_photographs(connection: Connection) -> int:
    return connection.execute(sa.select(sa.func.count()).where(_IS_UNASSIGNED)).scalar_one()


def list_photograph_ids(connection: Connection, offset: int, limit: int) -> list[int]:
    """The newest come first."""
    query = sa.select(photographs.c.id).where(_IS_UNASSIGNED).order_by(photographs.c.id.desc())
    return list(connection.scalars(query.offset(offset).limit(limit)))
