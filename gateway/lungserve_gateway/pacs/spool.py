"""The service's durable state. Each transition is one rename, so a kill leaves it consistent.

incoming/   files that are being received, written or deleted
waiting/    a directory for each job: one image, or the instances of one series
staged/     a job's outputs, committed together, before they move to the next three
outbox/     DICOM objects for the PACS
cases/      cases for the history
receipts/   digests of what was reported
failed/     jobs that cannot be processed, each with its reason
"""

import shutil
import threading
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from lungserve.utils.atomic_io import create_staging_directory, sync_paths, write_file_atomically
from lungserve_gateway.pacs.settings import PacsError
from lungserve_gateway.pacs.work_queue import WorkQueue

# The directories that count towards the size limit.
DATA_DIRECTORIES = ("waiting", "outbox", "cases", "failed")
_DIRECTORY_BY_SUFFIX = {".dcm": "outbox", ".case": "cases", ".receipt": "receipts"}
_DAY_S = 24 * 3600
_RETENTION_S = {"incoming": 300, "failed": 7 * _DAY_S, "receipts": 90 * _DAY_S}
# On a full disk no result could be written, so the spool would never drain.
_RESERVED_BYTES = 256 * 2**20
# Starts the name of a job that collects instances. Any other job is one image.
SERIES_PREFIX = "series-"
_LOCK_FILE = "lungserve-spool.lock"
# A series has an empty marker for each refused slice, and one until its transfer ends normally.
_AWAITED_SUFFIX, _OPEN_TRANSFER_FILE = ".awaited", "end.awaited"
# The count is the file's size, which changes atomically.
_CRASH_COUNT_FILE = "strikes"


class SpoolFullError(OSError):
    """The spool has reached its limit, or its disk the reserve."""


@dataclass(frozen=True, slots=True)
class Job:
    """A snapshot of a job. `revision` increases whenever an instance arrives or is refused."""

    name: str
    files: tuple[Path, ...]
    is_unfinished: bool
    revision: int


class Spool:
    """Locks `root`, and recovers what an earlier process left. Thread-safe."""

    def __init__(self, root: Path, limit_bytes: int) -> None:
        self.root, self.limit_bytes = root.resolve(), limit_bytes
        self.queues = {"waiting": WorkQueue(60), "outbox": WorkQueue(300), "cases": WorkQueue(60)}
        self._lock = threading.Lock()
        self._revisions: Counter[str] = Counter()
        self._file_lock = self._lock_root()
        for directory in (*DATA_DIRECTORIES, "incoming", "staged", "receipts"):
            (self.root / directory).mkdir(0o700, exist_ok=True)
        sync_paths(self.root, self.root.parent)
        for _, path in self.list_entries("incoming"):
            _remove_path(path)
        for directory in ("outbox", "cases"):
            for _, path in self.list_entries(directory):
                self.queues[directory].put(path.name)
        self._distribute_staged_outputs()
        # An upper bound: it only grows, and is measured again when it reaches the limit.
        self._estimated_bytes = self.measure_size()

    def close(self) -> None:
        self._file_lock.release()

    def list_entries(self, directory: str) -> list[tuple[float, Path]]:
        """Return each entry's modification time and path, oldest first."""
        entries = []
        for path in (self.root / directory).iterdir():
            with suppress(FileNotFoundError):
                entries.append((path.stat().st_mtime, path))
        return sorted(entries)

    def measure_size(self) -> int:
        return sum(_measure_tree(self.root / directory) for directory in DATA_DIRECTORIES)

    def add_instance(self, file: Path, job: str, instance: str, *, is_series: bool) -> None:
        """Move `file` into `job`. Unless this raises `OSError`, it is safe to acknowledge."""
        sync_paths(file)
        directory = self._get_job_directory(job)
        with self._lock:
            self._reserve_space(file.stat().st_size)
            directory.mkdir(0o700, exist_ok=True)
            if is_series:
                (directory / _OPEN_TRANSFER_FILE).touch(0o600)
            self._revisions[job] += 1
            file.replace(directory / f"{instance}.dcm")
            (directory / f"{instance}{_AWAITED_SUFFIX}").unlink(missing_ok=True)
            sync_paths(directory, directory.parent)

    def mark_refused(self, job: str, instance: str) -> bool:
        """Record that `job` lacks `instance`. Return whether that is new."""
        directory = self._get_job_directory(job)
        marker = directory / f"{instance}{_AWAITED_SUFFIX}"
        with self._lock:
            if marker.exists() or marker.with_suffix(".dcm").exists():
                return False
            directory.mkdir(0o700, exist_ok=True)
            marker.touch(0o600)
            self._revisions[job] += 1
            sync_paths(directory, directory.parent)
        return True

    def mark_transfer_finished(self, job: str) -> None:
        (self._get_job_directory(job) / _OPEN_TRANSFER_FILE).unlink(missing_ok=True)

    def is_unfinished(self, job: str) -> bool:
        """Whether a slice of `job` was refused, or its transfer has not ended normally."""
        directory = self._get_job_directory(job)
        # The first test spares a directory scan for each slice of a running transfer.
        is_open = (directory / _OPEN_TRANSFER_FILE).exists()
        return is_open or any(directory.glob(f"*{_AWAITED_SUFFIX}"))

    def snapshot_job(self, job: str) -> Job:
        with self._lock:
            self._distribute_staged_outputs()
            files = tuple(sorted(self._get_job_directory(job).glob("*.dcm")))
            return Job(job, files, self.is_unfinished(job), self._revisions[job])

    def get_crash_count(self, job: str) -> int:
        """Return how many attempts at `job` ended in an exception or the end of the process."""
        try:
            return (self._get_job_directory(job) / _CRASH_COUNT_FILE).stat().st_size
        except FileNotFoundError:
            return 0

    def set_crash_count(self, job: str, crash_count: int) -> None:
        path = self._get_job_directory(job) / _CRASH_COUNT_FILE
        with suppress(FileNotFoundError):
            path.touch(0o600)
            with path.open("r+b") as stream:
                stream.truncate(crash_count)

    def read_receipt(self, name: str) -> bytes | None:
        try:
            return (self.root / "receipts" / name).read_bytes()
        except FileNotFoundError:
            return None

    def commit_job(self, job: Job, outputs: Mapping[str, bytes], failure: str = "") -> bool:
        """Replace `job` with `outputs`, by file name. Return False if it has a newer revision.

        With a `failure` reason, the job moves to `failed/` instead of being deleted.
        """
        directory, incoming = self._get_job_directory(job.name), self.root / "incoming"
        with (
            create_staging_directory(incoming, mode=0o700) as batch,
            create_staging_directory(incoming, mode=0o700) as trash,
        ):
            for name, data in outputs.items():
                write_file_atomically(batch / name, data, 0o600)
            with self._lock:
                if self._revisions[job.name] != job.revision:
                    return False
                # After this rename, the receipt makes the job a duplicate if it survives a kill.
                batch.rename(self.root / "staged" / uuid.uuid4().hex)
                sync_paths(self.root / "staged")
                self._estimated_bytes += sum(map(len, outputs.values()))
                self._distribute_staged_outputs()
                target = (self.root / "failed" if failure else trash) / job.name
                if failure:
                    (directory / _CRASH_COUNT_FILE).unlink(missing_ok=True)
                    reason = f"{failure}\n".encode(errors="replace")
                    write_file_atomically(directory / "reason.txt", reason, 0o600)
                    _remove_path(target)
                with suppress(FileNotFoundError):
                    directory.rename(target)
                del self._revisions[job.name]
        return True

    def remove_expired_entries(self) -> None:
        for directory, retention_s in _RETENTION_S.items():
            for modified_time, path in self.list_entries(directory):
                if time.time() - modified_time > retention_s:
                    _remove_path(path)

    def _get_job_directory(self, job: str) -> Path:
        return self.root / "waiting" / job

    def _distribute_staged_outputs(self) -> None:
        for _, batch in self.list_entries("staged"):
            targets = {file: _DIRECTORY_BY_SUFFIX[file.suffix] for file in batch.iterdir()}
            for file, directory in targets.items():
                file.replace(self.root / directory / file.name)
                if directory in self.queues:
                    self.queues[directory].put(file.name)
            sync_paths(*{self.root / directory for directory in targets.values()})
            batch.rmdir()

    def _reserve_space(self, size: int) -> None:
        if shutil.disk_usage(self.root).free < _RESERVED_BYTES:
            raise SpoolFullError
        if self._estimated_bytes + size > self.limit_bytes:
            self._estimated_bytes = self.measure_size()
            # New instances take priority over failed jobs.
            for _, failed_job in self.list_entries("failed"):
                if size <= self.limit_bytes < self._estimated_bytes + size:
                    self._estimated_bytes -= _measure_tree(failed_job)
                    _remove_path(failed_job)
            if self._estimated_bytes + size > self.limit_bytes:
                raise SpoolFullError
        self._estimated_bytes += size

    def _lock_root(self) -> FileLock:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        names = {path.name for path in self.root.iterdir()} - {"lost+found"}
        if names and _LOCK_FILE not in names:
            raise PacsError(f"{self.root} holds other files. Give --spool a directory of its own.")
        # A mounted volume may have another owner. The subdirectories are private in any case.
        with suppress(PermissionError):
            self.root.chmod(0o700)
        # The lock file also marks the directory as a spool, so it must outlive the lock.
        lock = FileLock(self.root / _LOCK_FILE, mode=0o600, preserve_lock_file=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise PacsError(
                f"Another listener is using {self.root}. Stop it, or choose another with --spool."
            ) from None
        return lock


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _measure_tree(directory: Path) -> int:
    total_bytes = 0
    for parent, _, names in directory.walk():
        for name in names:
            with suppress(FileNotFoundError):
                total_bytes += (parent / name).stat().st_size
    return total_bytes
