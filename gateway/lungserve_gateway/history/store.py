"""The queries of the case history."""

import logging
import secrets
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, time, timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from lungserve_gateway.history.cases import (
    Case,
    CaseFilter,
    CaseList,
    CaseSearch,
    CaseUpdate,
    NewCase,
    StoredFrame,
    sanitize_text,
)
from lungserve_gateway.history.database import Database
from lungserve_gateway.history.errors import CaseNotFoundError, DiagnosisError, HistoryError
from lungserve_gateway.history.schema import cases, frames, settings, splits

logger = logging.getLogger(__name__)

_EXPIRY_INTERVAL_S = 600
# A delete blocks every other SQLite reader and writer, so each transaction stays short.
_EXPIRY_BATCH_SIZE = 50
_PRESERVED_COLUMNS = ("id", "patient", "diagnosis", "confirmed")


class History:
    """Thread-safe. Several processes may share its database."""

    def __init__(self, database: Database, retention_days: float | None = None) -> None:
        self.database, self.retention_days = database, retention_days
        self._insert = sqlite.insert if database.is_sqlite else postgresql.insert

    def save_case(self, new_case: NewCase) -> None:
        """Insert a case. Newer, different images under a known ID replace all but its review."""
        case = new_case.case
        upsert = (
            self._insert(cases)
            .values(case.model_dump())
            .on_conflict_do_update(
                index_elements=["id"],
                set_=case.model_dump(exclude={*_PRESERVED_COLUMNS}),
                where=(cases.c.time < case.time) & (cases.c.digest != case.digest),
            )
        )
        rows = [{"case_id": case.id, **frame.model_dump()} for frame in new_case.frames]
        with self.database.begin_write() as connection:
            if connection.scalar(upsert.returning(cases.c.id)):
                connection.execute(frames.delete().where(frames.c.case_id == case.id))
                connection.execute(frames.insert(), rows)

    def find_cases(self, search: CaseFilter) -> CaseList:
        conditions = list(_build_conditions(search))
        query = cases.select().where(*conditions).order_by(cases.c.time.desc(), cases.c.id)
        count = sa.select(sa.func.count()).select_from(cases).where(*conditions)
        with self.database.connect() as connection:
            return CaseList(
                total=connection.execute(count).scalar_one(),
                cases=_fetch_cases(connection, query.limit(search.limit).offset(search.offset)),
            )

    def list_labels(self) -> list[str]:
        with self.database.connect() as connection:
            return sorted(connection.scalars(sa.select(cases.c.label).distinct()))

    def list_confirmed_cases(self) -> list[Case]:
        """Return every case that has a diagnosis, oldest first."""
        query = cases.select().where(cases.c.diagnosis.is_not(None))
        with self.database.connect() as connection:
            return _fetch_cases(connection, query.order_by(cases.c.time, cases.c.id))

    def get_case(self, case_id: str) -> Case:
        with self.database.connect() as connection:
            return _fetch_case(connection, cases.select().where(_match_id(case_id)))

    def get_frames(self, case_id: str, *, key_frame_only: bool = False) -> list[StoredFrame]:
        """Return a case's frames in order, or only the one that has the heat map."""
        query = frames.select().where(frames.c.case_id == sanitize_text(case_id))
        if key_frame_only:
            query = query.where(frames.c.heatmap.is_not(None))
        with self.database.connect() as connection:
            rows = connection.execute(query.order_by(frames.c.number)).mappings().all()
        if not rows:
            raise CaseNotFoundError
        return [StoredFrame.model_validate(row) for row in rows]

    def update_case(self, case_id: str, update: CaseUpdate) -> Case:
        """Write the fields that `update` sets and that differ, with the row locked."""
        query = cases.select().where(_match_id(case_id)).with_for_update()
        with self.database.begin_write() as connection:
            case = _fetch_case(connection, query)
            if update.diagnosis not in (None, *case.probabilities):
                raise DiagnosisError(f"diagnosis must be one of {', '.join(case.probabilities)}.")
            fields = update.model_dump(exclude_unset=True)
            changes = {key: value for key, value in fields.items() if value != getattr(case, key)}
            if "diagnosis" in changes:
                changes["confirmed"] = datetime.now(UTC) if update.diagnosis else None
            if changes:
                connection.execute(cases.update().where(_match_id(case_id)), changes)
        return case.model_copy(update=changes)

    def delete_case(self, case_id: str) -> None:
        if not self._delete_cases(_match_id(case_id)):
            raise CaseNotFoundError

    def delete_expired_cases(self) -> int:
        """Delete the cases older than `retention_days`, and return their number."""
        if self.retention_days is None:
            return 0
        cutoff = datetime.now(UTC) - timedelta(days=self.retention_days)
        batch = sa.select(cases.c.id).where(cases.c.time < cutoff).limit(_EXPIRY_BATCH_SIZE)
        return sum(iter(lambda: self._delete_cases(cases.c.id.in_(batch)), 0))

    def get_splits(self) -> dict[str, str]:
        """Return the split of each patient and case that was ever exported, by pseudonym."""
        with self.database.connect() as connection:
            return {row.pseudonym: row.split for row in connection.execute(splits.select())}

    def set_splits(self, split_by_pseudonym: Mapping[str, str]) -> None:
        insert = self._insert(splits)
        upsert = insert.on_conflict_do_update(
            index_elements=["pseudonym"], set_={"split": insert.excluded.split}
        )
        rows = [{"pseudonym": key, "split": split} for key, split in split_by_pseudonym.items()]
        with self.database.begin_write() as connection:
            connection.execute(upsert, rows)

    def get_patient_key(self) -> bytes:
        with self.database.connect() as connection:
            return bytes.fromhex(_fetch_setting(connection, "patient_key"))

    def get_access_token(self, *, rotate: bool = False) -> str:
        """Return the history's own credential, generated on first use or with `rotate`."""
        insert = self._insert(settings).values(name="access_token", value=secrets.token_hex(24))
        with self.database.begin_write() as connection:
            if rotate:
                connection.execute(settings.delete().where(settings.c.name == "access_token"))
            connection.execute(insert.on_conflict_do_nothing())
            return _fetch_setting(connection, "access_token")

    def _delete_cases(self, condition: sa.ColumnElement[bool]) -> int:
        with self.database.begin_write() as connection:
            return connection.execute(cases.delete().where(condition)).rowcount


def connect_history(address: str, retention_days: float | None) -> History:
    """Open a history in a worker, whose parent deletes the expired cases."""
    return History(Database(address), retention_days)


@contextmanager
def open_history(
    address: str,
    retention_days: float | None = None,
    *,
    create: bool = True,
    may_be_down: bool = False,
) -> Iterator[History]:
    """Open a history, and delete its expired cases periodically until the block ends."""
    history = History(Database(address, create=create, may_be_down=may_be_down), retention_days)
    is_closed = threading.Event()

    def delete_expired() -> None:
        try:
            history.delete_expired_cases()
        except HistoryError as error:
            logger.error("Expired cases were not deleted. %s", error)

    def run_retention_loop() -> None:
        while not is_closed.wait(_EXPIRY_INTERVAL_S):
            delete_expired()

    try:
        delete_expired()
        threading.Thread(target=run_retention_loop, name="retention", daemon=True).start()
        yield history
    finally:
        is_closed.set()
        history.database.engine.dispose()


def _match_id(case_id: str) -> sa.ColumnElement[bool]:
    return cases.c.id == sanitize_text(case_id)


def _fetch_cases(connection: sa.Connection, query: sa.Select[Any]) -> list[Case]:
    return [Case.model_validate(row) for row in connection.execute(query).mappings()]


def _fetch_case(connection: sa.Connection, query: sa.Select[Any]) -> Case:
    if not (matches := _fetch_cases(connection, query)):
        raise CaseNotFoundError
    return matches[0]


def _fetch_setting(connection: sa.Connection, name: str) -> str:
    query = sa.select(settings.c.value).where(settings.c.name == name)
    return str(connection.execute(query).scalar_one())


def _build_conditions(search: CaseFilter) -> Iterator[sa.ColumnElement[bool]]:
    for column in ("modality", "label", "diagnosis", "channel", "model_version"):
        if value := getattr(search, column):
            yield cases.c[column] == value
    if isinstance(search, CaseSearch) and search.patient:
        yield (cases.c.patient == search.patient) | (cases.c.accession == search.patient)
    if search.confirmed is not None:
        yield cases.c.diagnosis.is_not(None) if search.confirmed else cases.c.diagnosis.is_(None)
    if search.since:
        yield cases.c.time >= datetime.combine(search.since, time.min, UTC)
    if search.until:
        yield cases.c.time <= datetime.combine(search.until, time.max, UTC)
