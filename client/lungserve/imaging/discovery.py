"""Finds the inputs in directories and ZIP archives: single files, and CT series."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

from lungserve.errors import InputError, NotApplicableError
from lungserve.imaging.archives import ArchiveMember, list_members
from lungserve.imaging.decoders import formats
from lungserve.imaging.error_context import translate_decoder_errors


class SeriesKey(NamedTuple):
    """Identifies a series. Some anonymizers give several patients the same UIDs."""

    patient: str
    issuer: str
    study: str
    uid: str


@dataclass(frozen=True, slots=True)
class Series:
    """The files of one CT series. It is accepted wherever a path is."""

    uid: str
    files: tuple[Path, ...]

    @property
    def directory(self) -> Path:
        return Path(os.path.commonpath([file.parent for file in self.files]))


@dataclass(frozen=True, slots=True)
class Found:
    """Inputs in a stable order, and the files that were skipped as containing no image.

    A file in a ZIP archive is an `ArchiveMember`, with `name`, `parent` and `open` like a path.
    """

    inputs: tuple[Path | Series, ...]
    strays: tuple[Path, ...]


def find_inputs(paths: Iterable[str | os.PathLike[str]], *, open_archives: bool = True) -> Found:
    """Find the inputs in `paths`. Directories and ZIP archives are searched recursively.

    Args:
        paths: Any other path is an input as it is.
        open_archives: Whether to search ZIP archives. If not, those in a directory are strays.
    """
    inputs: list[Path | Series] = []
    strays: list[Path] = []
    for path in map(Path, paths):
        if path.is_dir():
            found = group_files_by_series(_walk_directory(path, frozenset()))
            found = expand_archives(found) if open_archives else found
        else:
            found = _try_archive(path) if open_archives and is_archive(path) else Found((), ())
            # Without any image in an archive, decoding it reports the cause.
            found = found if found.inputs else Found((path,), ())
        inputs += found.inputs
        strays += found.strays
    return Found(tuple(inputs), tuple(strays))


def find_inputs_in_archive(archive: Path, *, applicable_only: bool = False) -> Found:
    """Find the inputs in a ZIP archive.

    Args:
        archive: The archive. Only its `open` method and its `str` are used.
        applicable_only: Make strays of the inputs that their DICOM header rules out, such as a
            lateral view or a coronal series, provided that another input remains.
    """
    members = cast(list[Path], list_members(archive))
    found = group_files_by_series(members)
    dicom_inputs = [
        item for item in found.inputs if _identify_file(_list_files(item)[0]) == "dicom"
    ]
    if not dicom_inputs:
        nested = [member for member in found.strays if _has_zip_name(member)]
        return found if found.inputs or not nested else Found(tuple(nested), ())
    # Beside DICOM, other images are the icons and previews of the disc's viewer. A file of no known
    # format may be a lost slice, and is reported.
    selected = [
        item for item in found.inputs if _identify_file(_list_files(item)[0]) in ("dicom", None)
    ]
    selected = _drop_identical_members(selected)
    if applicable_only:
        selected = [item for item in selected if _is_applicable(item)] or selected
    used = {file for item in selected for file in _list_files(item)}
    return Found(tuple(selected), tuple(member for member in members if member not in used))


def expand_archives(found: Found, *, applicable_only: bool = False) -> Found:
    """Replace each ZIP archive among `found.strays` with the inputs and strays in it."""
    inputs = list(found.inputs)
    strays: list[Path] = []
    for file in found.strays:
        # Office documents are ZIP archives too, so the name decides.
        inner = _try_archive(file, applicable_only) if _has_zip_name(file) else Found((), ())
        inputs += inner.inputs
        strays += inner.strays if inner.inputs else [file]
    return Found(tuple(inputs), tuple(strays))


def is_archive(file: Path) -> bool:
    return _identify_file(file) == "zip"


def group_files_by_series(files: Iterable[Path]) -> Found:
    """Group each CT series into one input. Files that contain no image become `strays`."""
    groups: dict[Path | SeriesKey, list[Path]] = {}
    strays: list[Path] = []
    for file in files:
        key = _get_file_group(file)
        (strays if key is None else groups.setdefault(key, [])).append(file)
    inputs = (
        group[0] if isinstance(key, Path) or len(group) == 1 else Series(key.uid, tuple(group))
        for key, group in groups.items()
    )
    return Found(tuple(inputs), tuple(strays))


def _try_archive(archive: Path, applicable_only: bool = False) -> Found:
    try:
        with translate_decoder_errors(archive.name):
            return find_inputs_in_archive(archive, applicable_only=applicable_only)
    except InputError:
        # Decoding it will report the cause.
        return Found((archive,), ())


def _drop_identical_members(inputs: list[Path | Series]) -> list[Path | Series]:
    """Keep the first of the files that have the same size and checksum."""
    distinct: dict[object, Path | Series] = {}
    for item in inputs:
        info = None if isinstance(item, Series) else cast(ArchiveMember, item).info
        distinct.setdefault((info.file_size, info.CRC) if info else item, item)
    return list(distinct.values())


def _has_zip_name(file: Path) -> bool:
    return file.suffix.lower() == ".zip" and not file.name.startswith(".") and file.is_file()


def _list_files(item: Path | Series) -> tuple[Path, ...]:
    return item.files if isinstance(item, Series) else (item,)


def _identify_file(file: Path) -> formats.Format | None:
    # Reading from a pipe would consume it.
    if not file.is_file():
        return None
    try:
        with translate_decoder_errors(file.name), file.open("rb") as stream:
            return formats.identify_format(stream.read(formats.HEAD_BYTES))
    except InputError:
        return None


def _is_applicable(item: Path | Series) -> bool:
    from lungserve.imaging.dicom.header import get_modality, read_header
    from lungserve.imaging.dicom.series import read_slice_header

    # Some scanners start a series with a reference image in another plane.
    files = _list_files(item)
    try:
        with translate_decoder_errors(""), files[len(files) // 2].open("rb") as stream:
            header, _ = read_header(stream)
            return get_modality(header) != "ct" or read_slice_header(header, 0).is_axial
    except InputError as error:
        return not isinstance(error, NotApplicableError)


def _walk_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    try:
        entries = sorted(directory.iterdir())
    except OSError:
        # Decoding it will report the cause.
        yield directory
        return
    ancestors |= {directory.resolve()}
    for entry in entries:
        if not entry.is_dir():
            yield entry
        elif not entry.name.startswith(".") and entry.resolve() not in ancestors:
            yield from _walk_directory(entry, ancestors)


def _get_file_group(file: Path) -> Path | SeriesKey | None:
    """Return the series of `file`, `file` if it is an input by itself, or None if no image."""
    name = file.name.lower()
    if (
        name.startswith(".")
        or name == "dicomdir"
        or (file.exists() and not (file.is_file() or file.is_dir()))
    ):
        return None
    try:
        with file.open("rb") as stream:
            head = stream.read(formats.HEAD_BYTES)
            format_name = formats.identify_format(head)
            if format_name == "dicom":
                from lungserve.imaging.dicom.header import get_group_key

                return get_group_key(stream, alone=file)
    except Exception:
        # It may be a corrupt image, which decoding will report.
        return file
    # Every gzip file starts like a compressed NIfTI, so only the name distinguishes them.
    is_image = format_name not in (None, "zip") and not name.endswith((".gz", ".tgz"))
    # Slices on discs have no extension, and a failed copy leaves them empty or zeroed.
    is_zeroed = not any(head) and not file.suffix[1:].isalpha()
    return file if is_image or is_zeroed or formats.IMAGE_NAME.search(name) else None
