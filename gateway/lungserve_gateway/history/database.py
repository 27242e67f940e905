"""Connections, transactions and migrations, for SQLite and PostgreSQL."""

import logging
import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import exc
from sqlalchemy.engine.interfaces import DBAPIConnection

from lungserve.utils.env import read_secret
from lungserve_gateway.history.errors import HistoryError

logger = logging.getLogger(__name__)

_MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")
_ADVISORY_LOCK_ID = int.from_bytes(b"lungs")
# A response waits for its case to be stored. A wait for a lock usually ends in success, and
# giving up loses the case, so it is longer than the wait for an unreachable host.
_LOCK_TIMEOUT_S, _NETWORK_TIMEOUT_S = 20, 5
_LIBPQ_OPTIONS = {
    "connect_timeout": _NETWORK_TIMEOUT_S,
    "keepalives_idle": _NETWORK_TIMEOUT_S,
    "keepalives_interval": 1,
    "tcp_user_timeout": 1000 * _NETWORK_TIMEOUT_S,
}
# These describe the connection, the file or the schema. Other errors may quote a row's values.
_QUOTABLE_ERRORS = (exc.DatabaseError, exc.OperationalError, exc.ProgrammingError, exc.TimeoutError)
_BOOLEANS = ("on", "off", "true", "false", "yes", "no", "none", "1", "0", "enabled", "disabled")


class Database:
    """A migrated database. Every failure is raised as `HistoryError`.

    Args:
        address: A SQLite file, or a PostgreSQL URL.
        create: Whether to create a missing SQLite file.
        may_be_down: Whether to defer the migration of an unreachable server to its first use.
    """

    def __init__(self, address: str, *, create: bool = True, may_be_down: bool = False) -> None:
        url = _parse_address(address)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.name = str(url.database if self.is_sqlite else url.set(query={}))
        self.engine = _open_sqlite(url, create) if self.is_sqlite else _open_postgresql(url)
        self._migration_lock, self._is_migrated = threading.Lock(), False
        self._sqlite_write_lock = threading.Lock()
        try:
            self._migrate_once()
        except HistoryError as error:
            self.engine.dispose()
            if self.is_sqlite or not may_be_down:
                raise
            logger.error("Starting without the database; cases will wait for it. %s", error)

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        self._migrate_once()
        with self._translate_errors(), self.engine.connect() as connection:
            yield connection

    def begin_write(self) -> AbstractContextManager[sa.Connection]:
        self._migrate_once()
        return self._begin_transaction()

    def compact(self) -> None:
        """Rewrite the tables without the space of deleted rows."""
        vacuum = "VACUUM" if self.is_sqlite else "VACUUM (FULL, ANALYZE) cases, frames"
        with self.connect() as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql(vacuum)

    def _migrate_once(self) -> None:
        with self._migration_lock:
            if not self._is_migrated:
                with self._begin_transaction() as connection:
                    self._upgrade_schema(connection)
                self._is_migrated = True

    def _upgrade_schema(self, connection: sa.Connection) -> None:
        if not self.is_sqlite:
            connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK_ID)))
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(_MIGRATIONS_DIRECTORY).replace("%", "%%"))
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise HistoryError(
                f"{self.name} was written by a newer lungserve, or by another program. "
                "Upgrade lungserve, or give the history a database of its own."
            ) from error

    @contextmanager
    def _begin_transaction(self) -> Iterator[sa.Connection]:
        with self._translate_errors(), ExitStack() as stack:
            if self.is_sqlite:
                # SQLite's writers poll for its lock, so with many threads some starve. They queue
                # here instead, and one per process polls.
                if not self._sqlite_write_lock.acquire(timeout=_LOCK_TIMEOUT_S):
                    raise exc.TimeoutError("database is locked")
                stack.callback(self._sqlite_write_lock.release)
            connection = stack.enter_context(self.engine.begin())
            if self.is_sqlite:
                # Upgrading a read lock fails at once if another writer is active. This waits.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except exc.SQLAlchemyError as error:
            cause = getattr(error, "orig", error)
            is_quotable = type(error) in _QUOTABLE_ERRORS
            detail = str(cause).partition("\n")[0] if is_quotable else type(cause).__name__
            raise HistoryError(f"The history at {self.name} cannot be used: {detail}") from None


def _parse_address(address: str) -> sa.URL:
    if address.strip().lower() in _BOOLEANS:
        raise HistoryError(
            f"The history is a file or a URL, not {address!r}. "
            "To store nothing, leave --history and LUNGSERVE_HISTORY unset."
        )
    if "://" not in address:
        # A mistyped URL must not become a file name, which could contain the password.
        if re.search(r"^postgres(ql)?:|:[^/]*@|password=", address):
            raise HistoryError("A history on a server starts with postgresql://.")
        return sa.URL.create("sqlite", database=address)
    try:
        url = sa.make_url(address)
    except exc.ArgumentError, ValueError:
        url = None
    if url and url.get_backend_name() in ("postgres", "postgresql") and "@" not in (url.host or ""):
        return url.set(drivername="postgresql+psycopg")
    if url and url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return sa.URL.create("sqlite", database=url.database)
    raise HistoryError(
        "The history must be a file, or postgresql://USER@HOST/DATABASE. "
        "In a password, write @ as %40."
    )


def _open_sqlite(url: sa.URL, create: bool) -> sa.Engine:
    file = Path(url.database or "").expanduser().resolve()
    try:
        if create:
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            # SQLite would make it readable by all. Its journal copies this file's mode.
            if not file.exists():
                file.touch(0o600)
        # Not opened: closing a second descriptor would drop SQLite's locks on the file.
        if (status := file.stat()).st_size == 0 and status.st_mode & 0o077:
            file.chmod(0o600)
    except OSError as error:
        raise HistoryError(f"The history at {file} cannot be opened: {error.strerror}.") from error
    engine = sa.create_engine(
        url.set(database=str(file)),
        hide_parameters=True,
        pool_timeout=_LOCK_TIMEOUT_S,
        connect_args={"timeout": _LOCK_TIMEOUT_S, "isolation_level": None},
    )

    @sa.event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _: object) -> None:
        # Deleted rows are overwritten. The journal stays the default: a WAL would keep copies.
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("PRAGMA foreign_keys = ON")

    return engine


def _open_postgresql(url: sa.URL) -> sa.Engine:
    options: dict[str, object] = {
        name: value for name, value in _LIBPQ_OPTIONS.items() if name not in url.query
    }
    try:
        if not url.password and (password := read_secret("LUNGSERVE_HISTORY_PASSWORD")):
            options["password"] = password
    except ValueError as error:
        raise HistoryError(str(error)) from error
    engine = sa.create_engine(
        url,
        hide_parameters=True,
        pool_pre_ping=True,
        pool_timeout=_LOCK_TIMEOUT_S,
        connect_args=options,
    )

    @sa.event.listens_for(engine, "connect")
    def configure_connection(connection: DBAPIConnection, _: object) -> None:
        connection.cursor().execute(f"SET lock_timeout = '{_LOCK_TIMEOUT_S}s'")
        connection.commit()

    return engine
