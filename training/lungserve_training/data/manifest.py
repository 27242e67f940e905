"""Parses CSV manifests, including those saved by spreadsheets or on Windows."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path, PureWindowsPath

from lungserve_training.errors import TrainingError

# A row's location, for error messages, and its cells by column name.
type Row = tuple[str, dict[str, str]]
type _NameIndexer = Callable[[Path], dict[str, str]]

_ALIASES = {
    "validation": "val",
    "valid": "val",
    "training": "train",
    "testing": "test",
    "x-ray": "xray",
    "covid-19": "covid",
    "covid19": "covid",
    "noncovid": "non-covid",
    "non-covid-19": "non-covid",
}
_MAX_HEADER_LINE = 20


def normalize_text(text: str) -> str:
    """Apply NFKC and case folding, collapse whitespace, and remove unprintable characters."""
    collapsed = " ".join(unicodedata.normalize("NFKC", text).split())
    return "".join(filter(str.isprintable, collapsed)).strip().casefold()


def normalize_identifier(text: str) -> str:
    """Normalize `text`, and strip the `.0` that spreadsheets append to integers."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", normalize_text(text))


def normalize_label(text: str) -> str:
    """Return the canonical spelling of a label, split, modality or column name."""
    text = re.sub(r"[\s_\u2010-\u2015]+", "-", normalize_identifier(text))
    return _ALIASES.get(text, text)


def read_rows(manifest: Path) -> list[Row]:
    """Return the non-blank rows, with each `path` resolved against the manifest's directory."""
    try:
        lines = io.StringIO(manifest.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError as error:
        raise TrainingError(f"{manifest} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    header_line, delimiter, columns = _find_header(manifest, lines)
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True)
    rows: list[Row] = []
    location = f"{manifest}, line {header_line + 1}"
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells[len(columns) :]):
                raise TrainingError(f"{location}: more cells than the header has columns.")
            # After an unclosed quote, the following rows are parsed as part of one cell.
            if any(_contains_rows(cell, delimiter, len(columns)) for cell in cells):
                raise TrainingError(f"{location}: a quotation mark is not closed.")
            if any(cells) and _normalize_columns(cells) != columns:
                row = dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))
                rows.append((location, row))
            location = f"{manifest}, line {header_line + 1 + reader.line_num}"
    except csv.Error as error:
        raise TrainingError(f"{location}: {error}. Is a quotation mark not closed?") from error
    _resolve_paths(manifest.parent, [(location, row) for location, row in rows if row["path"]])
    return rows


def _contains_rows(cell: str, delimiter: str, column_count: int) -> bool:
    return any(line.count(delimiter) >= column_count - 1 for line in cell.split("\n")[1:])


def _normalize_columns(cells: Iterable[str]) -> list[str]:
    return [re.sub(r"^patient-?id$", "patient", normalize_label(cell)) for cell in cells]


def _find_header(manifest: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the header's line number, the delimiter and the column names."""
    # Spreadsheets put titles above the header, and choose the delimiter by locale.
    for number, line in enumerate(lines[:_MAX_HEADER_LINE], start=1):
        for delimiter in ",;\t|":
            prefix = line[: csv.field_size_limit()]
            cells = next(csv.reader([prefix], delimiter=delimiter, skipinitialspace=True), [])
            columns = _normalize_columns(cells)
            if {"path", "label"} <= set(columns):
                if duplicates := [name for name in columns if name and columns.count(name) > 1]:
                    raise TrainingError(f"{manifest} has two columns named {duplicates[0]}.")
                return number, delimiter, columns
    raise TrainingError(
        f"{manifest} needs a header row with the columns path, label and patient. "
        f"It begins with {''.join(lines[:1]).strip()[:80]!r}."
    )


def _resolve_paths(directory: Path, rows: list[Row]) -> None:
    """Resolve each row's `path` in place. The caller reports files that do not exist."""
    index_names = cache(_index_names)
    windows_rows = [
        (location, row)
        for location, row in rows
        if PureWindowsPath(row["path"]).drive and not Path(row["path"]).is_absolute()
    ]
    if windows_rows:
        _strip_windows_root(directory, windows_rows, index_names)
    for _, row in rows:
        row["path"] = str(_match_case(directory / row["path"].replace("\\", "/"), index_names))


def _strip_windows_root(directory: Path, rows: list[Row], index_names: _NameIndexer) -> None:
    """Make absolute Windows paths relative to `directory`, removing one prefix from all rows.

    Matching each row's suffix separately could resolve `covid\\1.png` to `normal\\1.png`.
    """
    paths = [PureWindowsPath(row["path"]) for _, row in rows]
    for root in reversed(paths[0].parents):
        suffix = paths[0].relative_to(root).as_posix()
        if _match_case(directory / suffix, index_names).exists():
            break
    else:
        raise TrainingError(
            f"{rows[0][0]}: {paths[0]} is a Windows path, and its file is not under {directory}. "
            "Put the manifest in a directory above the images."
        )
    for (location, row), path in zip(rows, paths, strict=True):
        if not path.is_relative_to(root):
            raise TrainingError(
                f"{location}: {path} is a Windows path outside {root}, the root of the first one. "
                "Make it relative to the manifest."
            )
        row["path"] = path.relative_to(root).as_posix()


def _match_case(path: Path, index_names: _NameIndexer) -> Path:
    """Correct the case of `path`, which Windows and macOS ignore."""
    if path.exists() or path.parent == path:
        return path
    parent = _match_case(path.parent, index_names)
    return parent / index_names(parent).get(normalize_text(path.name), path.name)


def _index_names(directory: Path) -> dict[str, str]:
    """Map normalized names to the entries of `directory`, omitting ambiguous ones."""
    spellings = defaultdict(list)
    for entry in directory.iterdir() if directory.is_dir() else ():
        spellings[normalize_text(entry.name)].append(entry.name)
    return {key: names[0] for key, names in spellings.items() if len(names) == 1}
