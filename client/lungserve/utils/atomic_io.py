"""Writes that a concurrent reader, or a reader after a power failure, never sees half done."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

# Starts the name of every temporary file and directory, so that stale ones can be removed.
STAGING_PREFIX = ".staging-"


@contextmanager
def open_atomically(path: Path, *, mode: int | None = None) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces `path` if the block exits without an exception.

    `mode` sets the exact permissions. By default, the umask decides.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = _make_staging_path(path.parent)
    try:
        staged.touch(0o666 if mode is None else 0o600, exist_ok=False)
        with staged.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if mode is not None:
            staged.chmod(mode)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
    sync_paths(path.parent)


def write_file_atomically(path: Path, content: str | bytes, mode: int | None = None) -> None:
    """Replace `path` with `content`. Text is encoded as UTF-8."""
    with open_atomically(path, mode=mode) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def create_staging_directory(parent: Path, *, mode: int = 0o777) -> Iterator[Path]:
    """Yield a new hidden directory in `parent`. It is removed on exit unless it was committed."""
    staged = _make_staging_path(parent)
    staged.mkdir(mode, parents=True)
    try:
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def commit_directory(staged: Path, path: Path) -> None:
    """Flush the tree at `staged` and rename it to `path`, which must be absent or empty."""
    sync_paths(*(entry for entry in staged.rglob("*") if not entry.is_symlink()), staged)
    staged.rename(path)
    sync_paths(path.parent)


def remove_stale_staging_directories(parent: Path) -> None:
    """Remove what killed processes left in `parent`. The caller must hold its write lock."""
    for stale in parent.glob(f"{STAGING_PREFIX}*/"):
        shutil.rmtree(stale)


def sync_paths(*paths: Path) -> None:
    """Flush the content of files, and the entries of directories, to the disk."""
    if os.name == "nt":
        # Windows can neither open a directory nor flush a read-only descriptor.
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _make_staging_path(parent: Path) -> Path:
    return parent / f"{STAGING_PREFIX}{secrets.token_hex(8)}"
