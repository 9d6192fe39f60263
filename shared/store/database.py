"""Opening a store, its transactions and properties, and helpers that build typed queries.

A record is a NamedTuple. Its query is built from the names of its fields, so no caller depends on
the order of columns, and a row still costs only one tuple.
"""

import importlib
import os
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from opticdisc import migrations
from opticdisc.shared.errors import DISK_FULL, OpticDiscError
from opticdisc.shared.logs import get_error_name
from opticdisc.shared.paths import check_readable, path_exists
from opticdisc.shared.store import schema
from opticdisc.shared.store.schema import properties
from opticdisc.shared.suspension import defer_suspension

# Raised by a store that is down, full or busy. A photograph never causes these.
TRANSIENT_DATABASE_ERRORS = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError)

# Callers pass it between the operations of one transaction. Only the store runs SQL on it.
Connection = sa.Connection

_SQLITE_BUSY_TIMEOUT_S = 30
# The first version of SQLite that supports RETURNING.
_MIN_SQLITE_VERSION = (3, 35)
_CREATION_LOCK = 1
_WAL_CHECKPOINT_BYTES = 64_000_000
# VACUUM rewrites the whole file, so it runs only above this fraction of free pages.
_MAX_FREE_FRACTION = 0.1
_POSTGRES_DEFAULTS = {
    "application_name": "opticdisc",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "tcp_user_timeout": "30000",
}
_POSTGRESQL_DISK_FULL = "53100"
_LOCKED = "another process keeps the store locked; look for one that is suspended or frozen"
_FULL = "the store's disk is full"
_READ_ONLY = "the store is read-only"
# By SQLite's name for the error, or PostgreSQL's SQLSTATE.
_CAUSES = {
    **dict.fromkeys(("SQLITE_BUSY", "55P03", "57014"), _LOCKED),
    **dict.fromkeys(("SQLITE_FULL", _POSTGRESQL_DISK_FULL), _FULL),
    **dict.fromkeys(("SQLITE_READONLY", "25006"), _READ_ONLY),
}
# The second is what SQLite reports when it cannot grow its WAL index.
_SQLITE_DISK_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)

# Alembic's own table. Reading it directly saves every command the import of Alembic.
_alembic_version = sa.Table(
    "alembic_version", sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)
# Every transaction runs this, so it is text that needs no compilation.
_SELECT_IDENTITY = (
    "SELECT version_num, (SELECT value FROM properties WHERE name = 'secret') FROM alembic_version"
)
_REPLACED = "the store was deleted, moved or replaced while this process had it open"
_MIGRATED = "the store was migrated to another release while this process had it open"


class StoreError(OpticDiscError):
    """A store that cannot be used as it is."""


class StoreChangedError(StoreError):
    """The store is not the one that this process opened. No retry can succeed."""

    def __str__(self) -> str:
        return (
            f"Nothing more can be stored: {self.args[0]}. Start `opticdisc` again, in the release "
            "that matches the store."
        )


class Store:
    """A database, on SQLite or PostgreSQL. Threads may share one; processes may not."""

    def __init__(self, url: str, *, binary: bool = True) -> None:
        """Without `binary`, PostgreSQL returns text, which SQLAlchemy needs for reflection."""
        self.url = url
        self.engine = _create_engine(url, binary)
        self.is_sqlite = self.engine.dialect.name == "sqlite"
        self.path = Path(str(self.engine.url.database)).absolute() if self.is_sqlite else None
        # Both are set by the first `verify_identity`.
        self._secret: str | None = None
        self._file_status: os.stat_result | None = None
        # Pooled connections that the server had closed, and that were replaced.
        self.dropped_connection_count = 0
        if not self.is_sqlite:
            sa.event.listen(self.engine, "checkout", self._replace_if_dropped)

    def _replace_if_dropped(self, driver: Any, *_: object) -> None:
        if driver.was_dropped():
            self.dropped_connection_count += 1
            raise sa.exc.InvalidatePoolError

    def verify_identity(self) -> None:
        """Raise `StoreChangedError` if the file, the secret or the schema revision has changed.

        The first call records what is expected. From then on, every transaction checks it too.
        """
        with self.read() as connection:
            if self._secret is None:
                self._file_status = self.path.stat() if self.path else None
                self._secret = connection.exec_driver_sql(_SELECT_IDENTITY).one()[1]
            self._check_revision_and_secret(connection)

    def _check_revision_and_secret(self, connection: sa.Connection) -> None:
        if self._secret is not None:
            revision, secret = connection.exec_driver_sql(_SELECT_IDENTITY).one()
            if secret != self._secret:
                raise StoreChangedError(_REPLACED)
            if revision != migrations.REVISIONS[-1]:
                raise StoreChangedError(_MIGRATED)

    def _check_file(self) -> None:
        """SQLite commits into an unlinked file without error, and reconnects to its replacement."""
        if self.path and self._file_status:
            with suppress(FileNotFoundError, NotADirectoryError):
                if os.path.samestat(self.path.stat(), self._file_status):
                    return
            raise StoreChangedError(_REPLACED)

    def disable_fsync(self) -> None:
        """Let SQLite commit without fsync, so that it holds the write lock for less time.

        A power failure may then undo the last commits, so use it only for work that can be redone.
        """
        if self.is_sqlite:
            self.engine.dispose()
            sa.event.listen(self.engine, "connect", _disable_commit_fsync)

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """Yield a connection in autocommit mode, which holds no locks between statements."""
        self._check_file()
        with self.engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self, *, sqlite_timeout_s: float = _SQLITE_BUSY_TIMEOUT_S) -> Iterator[sa.Connection]:
        """Yield a transaction. Compute beforehand: on SQLite it holds the only write lock."""
        self._check_file()
        # The drivers run in autocommit, so that a single statement costs one round trip, not three.
        with defer_suspension(), self.engine.begin() as connection:
            if self.is_sqlite:
                _begin_sqlite_transaction(connection.connection.driver_connection, sqlite_timeout_s)
            else:
                connection.exec_driver_sql("BEGIN")
            self._check_revision_and_secret(connection)
            deferred: dict[Any, set[Any]] = {}
            connection.execution_options(deferred_operations=deferred)
            yield connection
            for operation, items in deferred.items():
                operation(connection, items)
            self._check_file()

    @contextmanager
    def write_once(self) -> Iterator[sa.Connection]:
        """Yield a connection for a single write statement, which needs no BEGIN and COMMIT.

        On PostgreSQL a migration may begin between the check and the statement, so store no
        result or decision this way.
        """
        with self.write() if self.is_sqlite else self.read() as connection:
            if not self.is_sqlite:
                self._check_revision_and_secret(connection)
            yield connection

    def build_insert(self, table: sa.Table) -> Any:
        """Return an INSERT that supports `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return build_insert(self.engine.dialect.name, table)

    def get_secret(self) -> str:
        """Return the store's random secret, which keys its pseudonyms."""
        query = sa.select(schema.properties.c.value).where(schema.properties.c.name == "secret")
        with self.read() as connection:
            return connection.execute(query).scalar_one()

    def reclaim_free_space(self) -> None:
        """Shrink SQLite's file if much of it is free. Other writers block meanwhile."""
        # If the store is busy or the disk has no space for a copy, the space is reused later.
        with suppress(*TRANSIENT_DATABASE_ERRORS), defer_suspension(), self.read() as connection:
            free_pages = connection.exec_driver_sql("PRAGMA freelist_count").scalar_one()
            pages = connection.exec_driver_sql("PRAGMA page_count").scalar_one()
            if free_pages > _MAX_FREE_FRACTION * pages:
                connection.exec_driver_sql("VACUUM")

    def close(self) -> None:
        self.engine.dispose()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_store(url: str, *, upgrade: bool = False, create: bool = True) -> Store:
    """Open a store, creating it if it is new. An older one is rejected unless `upgrade` is set."""
    store = Store(url)
    try:
        if path := store.path:
            # SQLite's own error does not name the cause.
            check_readable(path)
            if not (create or path_exists(path)):
                raise StoreError(
                    f"There is no store at {path}. Name an output folder of `opticdisc run` "
                    "with --run, or a service's store with OPTICDISC_DATABASE_URL."
                )
            _create_private_file(path)
        current_revision = get_schema_revision(store) or _create_schema(store)
        if current_revision not in migrations.REVISIONS:
            raise StoreError("A newer opticdisc made this store. Upgrade opticdisc to open it.")
        if current_revision != migrations.REVISIONS[-1]:
            if not upgrade:
                raise StoreError("The store is of an older release. Run `opticdisc migrate`.")
            with Store(url, binary=False) as text_store, text_store.write() as connection:
                acquire_advisory_lock(connection, _CREATION_LOCK)
                if not store.is_sqlite:
                    # Every transaction begins by reading this table. Those in progress finish
                    # first, and later ones see the new revision.
                    connection.exec_driver_sql(f"LOCK TABLE {_alembic_version.name}")
                migrations.upgrade(connection)
        store.verify_identity()
    except BaseException as error:
        store.close()
        if store.path and isinstance(error, sa.exc.OperationalError):
            _check_writable(store.path)
        raise
    return store


def _check_writable(store_path: Path) -> None:
    """SQLite creates its write-ahead log beside the store, even to read."""
    for path in (store_path.parent, store_path):
        if path_exists(path) and not os.access(path, os.W_OK):
            raise StoreError(
                f"{path} is read-only, and the store needs write access even to be read. Give this "
                "user write permission, or work on a copy of the directory."
            ) from None


def get_run_store_url(output_directory: Path) -> str:
    """Return the URL of the store that `opticdisc run` keeps in its output directory."""
    path = str(output_directory.absolute() / "opticdisc.db")
    return sa.URL.create("sqlite", database=path).render_as_string()


def to_absolute_url(url: str) -> str:
    """Return the URL, password included, in a form that works from any working directory."""
    parsed = sa.make_url(url)
    if parsed.get_backend_name() == "sqlite" and parsed.database:
        parsed = parsed.set(database=str(Path(parsed.database).absolute()))
    return parsed.render_as_string(hide_password=False)


def redact_password(url: str) -> str:
    return str(sa.make_url(url))


def get_database_time(connection: Connection) -> float:
    """Return the database's time, in seconds since 1970."""
    return connection.execute(sa.select(schema.now())).scalar_one()


def get_schema_revision(store: Store) -> str | None:
    with store.read() as connection:
        return _read_revision(connection)


def acquire_advisory_lock(connection: Connection, lock_id: int, *, shared: bool = False) -> None:
    """Block until this transaction holds the lock. SQLite serialises all writers anyway."""
    if connection.dialect.name != "sqlite":
        lock = sa.func.pg_advisory_xact_lock_shared if shared else sa.func.pg_advisory_xact_lock
        connection.execute(sa.select(lock(lock_id)))


def defer_until_commit[T](
    connection: Connection, operation: Callable[[Connection, set[T]], None], items: Iterable[T]
) -> None:
    """Have `Store.write` call `operation` once, on all its items, just before it commits."""
    for item in items:
        connection.get_execution_options()["deferred_operations"].setdefault(operation, set()).add(
            item
        )


def build_in_clause(column: Any, name: str) -> sa.ColumnElement[bool]:
    """Return `column IN :name`, for a statement that is built once and given a list."""
    return column.in_(sa.bindparam(name, expanding=True))


def build_upsert(
    dialect: str, table: sa.Table, *, where: Any = None, **overrides: Any
) -> sa.Insert:
    """Return an INSERT that overwrites a row of the same primary key."""
    insert = build_insert(dialect, table)
    values = {c.key: insert.excluded[c.key] for c in table.columns if not c.primary_key}
    return insert.on_conflict_do_update(
        index_elements=table.primary_key, set_=values | overrides, where=where
    )


@cache
def build_insert_if_absent(dialect: str, table: sa.Table) -> sa.Insert:
    return build_insert(dialect, table).on_conflict_do_nothing()


def build_insert(dialect: str, table: sa.Table) -> Any:
    # Imported on demand: PostgreSQL's dialect adds 0.04 s to the start-up of a SQLite command.
    return importlib.import_module(f"sqlalchemy.dialects.{dialect}").insert(table)


def is_database_error(error: Exception) -> bool:
    return isinstance(error, sa.exc.SQLAlchemyError | sqlite3.Error | StoreChangedError)


def is_database_failure(error: Exception) -> bool:
    """Return whether the database itself failed, as opposed to rejecting one row's values."""
    is_row_error = isinstance(error, sa.exc.IntegrityError | sa.exc.DataError)
    return is_database_error(error) and not is_row_error


def describe_outage(error: Exception) -> str:
    """Return a short cause that quotes no data."""
    if isinstance(error, StoreChangedError):
        return f"{error.args[0]}; restart the process"
    return _get_known_cause(error) or f"the store does not answer ({get_error_name(error)})"


def _get_known_cause(error: Exception) -> str | None:
    cause = getattr(error, "orig", None)
    return _CAUSES.get(getattr(cause, "sqlstate", None) or getattr(cause, "sqlite_errorname", ""))


def describe_database_error(error: Exception) -> str:
    """Return an error message for the command line."""
    if isinstance(error, StoreChangedError):
        return str(error)
    cause = error if isinstance(error, sqlite3.Error) else getattr(error, "orig", None)
    if getattr(cause, "sqlite_errorcode", None) in _SQLITE_DISK_FULL:
        return DISK_FULL
    if getattr(cause, "sqlstate", None) == _POSTGRESQL_DISK_FULL:
        return "The disk of the database is full. Free some space and run the command again."
    if known_cause := _get_known_cause(error):
        return (
            f"The store cannot be used: {known_cause}. Put that right, and run the command again."
        )
    # An error with no SQLSTATE comes from SQLite or from connecting. Its text quotes no patient's
    # data, so it can be shown.
    is_safe = cause is not None and getattr(cause, "sqlstate", None) is None
    detail = str(cause).partition("\n")[0] if is_safe else get_error_name(error)
    if isinstance(cause, sqlite3.Error):
        # The store may be an output directory's, which no setting names.
        return (
            f"The store cannot be used ({detail}). Check that its file is an intact store, that "
            "the file and its directory are writable and that the disk has room, then run the "
            "command again."
        )
    return (
        f"The store cannot be used ({detail}). Check that OPTICDISC_DATABASE_URL is right, that "
        "the database is running and that its disk has room, then run the command again."
    )


def _read_revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(_alembic_version.name):
        return None
    return connection.scalar(sa.select(_alembic_version.c.version_num))


def _create_schema(store: Store) -> str:
    with store.write() as connection:
        acquire_advisory_lock(connection, _CREATION_LOCK)
        if current_revision := _read_revision(connection):
            return current_revision
        schema.metadata.create_all(connection, checkfirst=False)
        _alembic_version.create(connection, checkfirst=True)
        connection.execute(_alembic_version.insert().values(version_num=migrations.REVISIONS[-1]))
        connection.execute(
            schema.properties.insert().values(name="secret", value=secrets.token_hex(32))
        )
    return migrations.REVISIONS[-1]


def _create_private_file(path: Path) -> None:
    # Do not open an existing file: closing it would drop this process's SQLite locks on it.
    if not path_exists(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))


def _create_engine(url: str, binary: bool) -> sa.Engine:
    try:
        parsed = sa.make_url(url)
        backend = parsed.get_backend_name()
    except sa.exc.ArgumentError, ValueError:
        backend = ""
    options: dict[str, Any] = {"hide_parameters": True, "isolation_level": "AUTOCOMMIT"}
    if backend == "sqlite" and parsed.database not in (None, "", ":memory:"):
        if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
            raise StoreError(
                f"This Python has SQLite {sqlite3.sqlite_version}, and the store needs 3.35 or "
                "later. Install opticdisc in a Python from uv, conda-forge or python.org."
            )
        engine = sa.create_engine(
            parsed, connect_args={"timeout": _SQLITE_BUSY_TIMEOUT_S}, **options
        )
        sa.event.listen(engine, "connect", _configure_sqlite)
        return engine
    if backend in ("postgresql", "postgres"):
        query = {**_POSTGRES_DEFAULTS, **parsed.query}
        engine = sa.create_engine(
            parsed.set(drivername="postgresql+psycopg", query=query), **options
        )
        sa.event.listen(engine, "do_connect", partial(_connect_to_postgres, binary))
        return engine
    raise StoreError(
        "OPTICDISC_DATABASE_URL is not a URL of SQLite or PostgreSQL. "
        "Write it as sqlite:///path/to/opticdisc.db or postgresql://user@host/database."
    )


def _connect_to_postgres(binary: bool, _dialect: Any, _record: Any, args: Any, options: Any) -> Any:
    # Imported here: psycopg adds 0.12 s to the start-up of a SQLite command.
    from opticdisc.shared.store import postgres

    driver = postgres.MonitoredConnection.open_connection(*args, **options)
    if (encoding := driver.info.parameter_status("server_encoding")) != "UTF8":
        driver.close()
        raise StoreError(
            f"The database's encoding is {encoding}, and patients' names need UTF8. Make one "
            "with `createdb --encoding=UTF8 --locale=C --template=template0`, and name it in "
            "OPTICDISC_DATABASE_URL."
        )
    if binary:
        driver.cursor_factory = postgres.BinaryCursor
    return driver


def _configure_sqlite(driver: sqlite3.Connection, _: object) -> None:
    _execute_when_unlocked(driver, "PRAGMA journal_mode = WAL")
    driver.execute("PRAGMA foreign_keys = ON")
    # Some builds write zeros over every freed page. `forget` clears free space itself.
    driver.execute("PRAGMA secure_delete = FAST")
    # The cache holds a batch of files. With a large WAL, most files' bytes are deleted again before
    # a checkpoint would copy them into the database. Storing, reading and deleting a 1.5 MB file
    # takes 8.4 ms of CPU with both, and 11.0 ms with SQLite's defaults.
    driver.execute("PRAGMA cache_size = -16000")
    # Stores of 0.1.0 have larger pages than SQLite's default.
    (page_bytes,) = driver.execute("PRAGMA page_size").fetchone()
    driver.execute(f"PRAGMA wal_autocheckpoint = {_WAL_CHECKPOINT_BYTES // page_bytes}")


def _disable_commit_fsync(driver: sqlite3.Connection, _: object) -> None:
    driver.execute("PRAGMA synchronous = NORMAL")


def _begin_sqlite_transaction(driver: Any, timeout_s: float) -> None:
    # Poll for the lock here. SQLite would sleep up to 100 ms between retries, and miss the
    # short gaps between a bulk writer's transactions.
    driver.execute("PRAGMA busy_timeout = 0")
    try:
        _execute_when_unlocked(driver, "BEGIN IMMEDIATE", timeout_s)
    except sqlite3.OperationalError as error:
        raise sa.exc.OperationalError("BEGIN IMMEDIATE", None, error) from None
    finally:
        driver.execute(f"PRAGMA busy_timeout = {_SQLITE_BUSY_TIMEOUT_S * 1000}")


def _execute_when_unlocked(
    driver: sqlite3.Connection, statement: str, timeout_s: float = _SQLITE_BUSY_TIMEOUT_S
) -> None:
    started_s = time.monotonic()
    while True:
        try:
            driver.execute(statement)
            return
        except sqlite3.OperationalError as error:
            elapsed_s = time.monotonic() - started_s
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or elapsed_s > timeout_s:
                raise
            time.sleep(0.002)


# By default PostgreSQL scans all of `decisions`, `outcomes` and `patients` for each page of 5,000
# (EXPLAIN at 100,000 photographs), so the total cost is quadratic. With these it scans none. At
# that size they save no CPU yet. JIT and parallel workers would add a start-up cost to each page.
_INDEX_SCAN_SETTINGS = "SELECT " + ", ".join(
    f"set_config('{name}', '0', true)"
    for name in (
        *("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin"),
        *("jit", "max_parallel_workers_per_gather"),
    )
)


def force_index_scans(connection: Connection) -> None:
    """Override the planner settings until the transaction ends."""
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql(_INDEX_SCAN_SETTINGS)


@contextmanager
def read_with_index_scans(store: Store) -> Iterator[Connection]:
    # On PostgreSQL a transaction takes no lock, and the settings end with it.
    with (store.read if store.is_sqlite else store.write)() as connection:
        force_index_scans(connection)
        yield connection


# Where the review page was last served.
WEB_ADDRESS = "web_address"
# The name pattern and the manifest that were last given, for uploads to follow.
METADATA_SOURCES = "naming"
# The release and the limits with which the summaries were computed.
SUMMARY_RULES = "list_rules"

_SELECT_PROPERTY = sa.select(properties.c.value).where(properties.c.name == sa.bindparam("name"))


def get_property(store: Store, name: str) -> str:
    with store.read() as connection:
        return connection.scalar(_SELECT_PROPERTY, {"name": name}) or ""


def set_property(store: Store, name: str, value: str) -> None:
    with store.write_once() as connection:
        connection.execute(
            build_upsert(connection.dialect.name, properties), {"name": name, "value": value}
        )


def select_record[R: NamedTuple](
    record: type[R], *tables: sa.FromClause, **expressions: Any
) -> sa.Select:
    """Select each field from `expressions`, or else from the first table that has its name."""
    columns = {column.key: column for table in reversed(tables) for column in table.c}
    columns |= expressions
    return sa.select(*(columns[name].label(name) for name in record._fields))


def fetch_all[R: NamedTuple](record: type[R], result: sa.Result) -> list[R]:
    if tuple(result.keys()) != record._fields:
        raise TypeError(f"expected the columns {record._fields}, got {tuple(result.keys())}")
    return list(map(record._make, result.all()))


def iter_pages(
    store: Store, query: sa.Select, key: Any, page_size: int
) -> Iterator[Sequence[sa.Row]]:
    """Yield pages in ascending order of the unique column `key`, holding no lock between them."""
    page_query = first_query = query.order_by(key).limit(page_size)
    while True:
        with store.read() as connection:
            if not (rows := connection.execute(page_query).all()):
                return
        yield rows
        page_query = first_query.where(key > rows[-1]._mapping[key])


def fetch_first[R: NamedTuple](record: type[R], result: sa.Result) -> R | None:
    return next(iter(fetch_all(record, result)), None)


def insert_records(
    connection: sa.Connection, table: sa.Table, records: Sequence[NamedTuple]
) -> None:
    if records:
        connection.execute(table.insert(), [record._asdict() for record in records])
