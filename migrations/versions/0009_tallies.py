"""Running counts of the statuses, and room on PostgreSQL to move a pointer within its page."""

from collections.abc import Iterator

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_COUNTED_TABLES = ("outcomes", "files")
# The rows that each event subtracts from a counter, and those that it adds.
_EVENTS = {"INSERT": ("new",), "UPDATE": ("old", "new"), "DELETE": ("old",)}
_SIGNS = {"old": -1, "new": 1}
_ADD = """
INSERT INTO tallies (status, part, number) {}
ON CONFLICT (status, part) DO UPDATE SET number = tallies.number + excluded.number;
"""
# About one statement in a hundred merges the shards that no other transaction locks into its own.
_FOLD_ON_POSTGRESQL = f"""
IF random() < 0.01 THEN
    WITH folded AS (
        DELETE FROM tallies WHERE (status, part) IN (
            SELECT status, part FROM tallies WHERE part != txid_current() FOR UPDATE SKIP LOCKED
        ) RETURNING status, number
    )
    {_ADD.format("SELECT status, txid_current(), sum(number) FROM folded GROUP BY status")}
END IF;
"""


def iter_counter_triggers(dialect: str) -> Iterator[str]:
    """Yield the statements that create them."""
    return _iter_sqlite_triggers() if dialect == "sqlite" else _iter_postgresql_triggers()


def _iter_sqlite_triggers() -> Iterator[str]:
    for event, sides in _EVENTS.items():
        added = (f"SELECT {x}.status, 0, {_SIGNS[x]} WHERE {x}.status IS NOT NULL" for x in sides)
        body = "".join(map(_ADD.format, added))
        when = "UPDATE OF status" if event == "UPDATE" else event
        only = "WHEN old.status IS NOT new.status" if event == "UPDATE" else ""
        for table in _COUNTED_TABLES:
            name = f"tally_{table}_{event.lower()}"
            yield f"CREATE TRIGGER {name} AFTER {when} ON {table} {only} BEGIN {body} END"


def _iter_postgresql_triggers() -> Iterator[str]:
    """They run once for a statement, since `fuse` changes thousands of rows in one."""
    for event, sides in _EVENTS.items():
        moved = " UNION ALL ".join(
            f"SELECT status, {_SIGNS[x]} AS sign FROM {x}_rows" for x in sides
        )
        summed = (
            f"SELECT status, txid_current(), sum(sign) FROM ({moved}) AS moved "
            "WHERE status IS NOT NULL GROUP BY status HAVING sum(sign) != 0"
        )
        function = f"tally_{event.lower()}"
        yield (
            f"CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql AS $$ "
            f"BEGIN {_ADD.format(summed)} {_FOLD_ON_POSTGRESQL} RETURN NULL; END $$"
        )
        seen = " ".join(f"{x} TABLE AS {x}_rows" for x in sides)
        for table in _COUNTED_TABLES:
            yield (
                f"CREATE TRIGGER {function} AFTER {event} ON {table} REFERENCING {seen} "
                f"FOR EACH STATEMENT EXECUTE FUNCTION {function}()"
            )


def upgrade() -> None:
    dialect = op.get_bind().dialect.name
    op.create_table(
        "tallies",
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("part", sa.BigInteger(), nullable=False, autoincrement=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("status", "part", name="pk_tallies"),
    )
    for statement in iter_counter_triggers(dialect):
        op.execute(statement)
    statuses = " UNION ALL ".join(f"SELECT status FROM {table}" for table in _COUNTED_TABLES)
    op.execute(
        "INSERT INTO tallies (status, part, number) "
        f"SELECT status, 0, count(*) FROM ({statuses}) AS counted "
        "WHERE status IS NOT NULL GROUP BY status"
    )
    if dialect == "postgresql":
        op.execute("ALTER TABLE outcomes SET (fillfactor = 50)")
