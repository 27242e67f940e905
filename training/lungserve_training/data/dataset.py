"""Lists labelled images from a CSV manifest or from a directory per class."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lungserve.errors import InputError
from lungserve.imaging.decoders import formats
from lungserve.imaging.dicom.header import read_header
from lungserve.imaging.discovery import Series, find_inputs
from lungserve.imaging.error_context import translate_decoder_errors
from lungserve.model_card import MODALITIES, ROUTER
from lungserve.utils.types import Array
from lungserve_training.data.manifest import (
    Row,
    normalize_identifier,
    normalize_label,
    normalize_text,
    read_rows,
)
from lungserve_training.errors import TrainingError

SPLITS = ("train", "val", "test")
# Placeholders for a missing value. As a patient ID, one would merge unrelated patients.
_MISSING_VALUE = re.compile(r"n/?a|#n/a|#[a-z/0]+[!?]|nan|null|[-?]")
# These are valid labels, but count as missing in every other column.
_UNKNOWN_VALUES = ("none", "unknown")


@dataclass(frozen=True, slots=True)
class Example:
    """One labelled file. An empty string means that the dataset gives no value."""

    path: str
    label: str
    patient: str
    source: str = ""
    # Frames with the same `clip` are scored as one case.
    clip: str = ""
    split: str = ""
    fold: str = ""
    # The type of pneumonia, such as bacterial or viral.
    subtype: str = ""
    # The hospital. Sources that share patients or equipment have one site.
    site: str = ""
    note: str = ""


def get_sources(examples: Sequence[Example]) -> Array:
    return np.array([example.source for example in examples])


def get_sites(examples: Sequence[Example]) -> Array:
    """Return each example's site, or its source if it has none."""
    return np.array([example.site or example.source for example in examples])


def load_examples(
    data: Path,
    model: str,
    patient_pattern: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> list[Example]:
    """Return `list_examples(...)`, after checking that its classes can train `model`."""
    examples = list_examples(data, model, patient_pattern, labels)
    classes = sorted({example.label for example in examples})
    if len(classes) < 2:
        raise TrainingError(f"{data} needs at least two classes for {model}, and has {classes}.")
    if model == ROUTER and not set(classes) <= set(MODALITIES):
        raise TrainingError(
            f"The router needs a modality column, or directories named {', '.join(MODALITIES)}."
        )
    return examples


def list_examples(
    data: Path,
    model: str,
    patient_pattern: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> list[Example]:
    """Return the examples for `model`, sorted by path.

    Args:
        data: A CSV manifest, or a directory of `[<split>/]<label>/[<patient>/]<file>`.
        model: A modality, which filters the rows, or `router`, whose labels are the modalities.
        patient_pattern: A regular expression that matches the patient ID in a file name.
        labels: Maps the dataset's labels to class names.

    Raises:
        TrainingError: A row is invalid. The message gives its line.
    """
    if not data.exists():
        raise TrainingError(
            f"{data} does not exist. Give a CSV manifest, or a directory of class directories."
        )
    label_map = normalize_label_map(labels)
    examples: dict[str, Example] = {}
    for location, row in _list_directory_rows(data) if data.is_dir() else read_rows(data):
        modality = normalize_label(row.get("modality", ""))
        if "modality" in row and modality not in MODALITIES:
            raise TrainingError(
                f"{location}: modality is {modality!r}; expected one of {', '.join(MODALITIES)}."
            )
        if model == ROUTER and modality:
            row |= {"label": modality, "clip": ""}
        elif modality not in ("", model):
            continue
        example = _parse_example(location, row, patient_pattern, label_map)
        if examples.setdefault(example.path, example) != example:
            raise TrainingError(f"{location}: {example.path} is listed before, with other values.")
    return sorted(examples.values(), key=lambda example: example.path)


def normalize_label_map(labels: Mapping[str, str] | None) -> dict[str, str]:
    return {normalize_label(old): normalize_label(new) for old, new in (labels or {}).items()}


def _parse_example(
    location: str, row: dict[str, str], patient_pattern: str | None, label_map: Mapping[str, str]
) -> Example:
    def get_cell(column: str) -> str:
        text = normalize_text(row.get(column, ""))
        return "" if _MISSING_VALUE.fullmatch(text) or text in _UNKNOWN_VALUES else text

    for column in ("path", "label"):
        if not row.get(column):
            raise TrainingError(f"{location}: the {column} is empty.")
    path, split = Path(row["path"]), normalize_label(get_cell("split"))
    if not path.exists():
        raise TrainingError(f"{location}: {path} does not exist.")
    if split not in ("", *SPLITS):
        raise TrainingError(f"{location}: split is {split!r}; expected one of {', '.join(SPLITS)}.")
    patient = get_cell("patient") or _find_patient(path, patient_pattern, row.get("_directory", ""))
    if not patient:
        raise TrainingError(
            f"{location}: no patient ID for {path.name}. Add a `patient` column or a directory per "
            "patient, or pass --patient-pattern: '^[^_]+' takes the file name up to its first "
            "underscore, and '.+' makes every file a different patient."
        )
    if re.fullmatch(r"\d[.,]\d+e\+\d\d", patient):
        raise TrainingError(
            f"{location}: a spreadsheet has rounded the patient ID to {patient.upper()}. "
            "Format that column as text, and enter the IDs again."
        )
    return Example(
        path=str(path.resolve()),
        label=_parse_label(location, normalize_label(row["label"]), label_map),
        patient=normalize_identifier(patient),
        source=get_cell("source"),
        clip=normalize_identifier(get_cell("clip")),
        split=split,
        fold=normalize_identifier(get_cell("fold")),
        subtype=normalize_label(get_cell("subtype")),
        site=get_cell("site"),
        note=get_cell("note"),
    )


def _parse_label(location: str, label: str, label_map: Mapping[str, str]) -> str:
    if label in label_map:
        return label_map[label]
    if re.fullmatch(r"-?\d+", label):
        raise TrainingError(
            f"{location}: the label is {label}, and numeric labels are ambiguous. "
            "Map them to classes, as in --labels 0=covid,1=pneumonia,2=normal."
        )
    if _MISSING_VALUE.fullmatch(label):
        raise TrainingError(
            f"{location}: the label is {label}, which marks a missing value. Remove the row, or "
            f"map it to a class with --labels {label}=NAME."
        )
    return label


def _find_patient(path: Path, pattern: str | None, directory_name: str) -> str:
    """Use `pattern`, else the DICOM tag, else `directory_name`, which might be a date instead."""
    if pattern:
        match = re.search(pattern, path.name)
        return match.group() if match else ""
    if path.is_dir():
        if inputs := find_inputs([path], open_archives=False).inputs:
            return _find_patient(_list_files(inputs[0])[0], None, directory_name)
        return directory_name
    try:
        with translate_decoder_errors(str(path)), path.open("rb") as stream:
            if formats.identify_format(stream.read(formats.HEAD_BYTES)) != "dicom":
                return directory_name
            return str(read_header(stream)[0].get("PatientID") or directory_name)
    except InputError as error:
        raise TrainingError(str(error)) from error


def _list_files(source: Path | Series) -> tuple[Path, ...]:
    return source.files if isinstance(source, Series) else (source,)


def _list_directory_rows(root: Path) -> list[Row]:
    """Return a row per file. The slices of a CT series share one `clip`."""
    rows = []
    for source in find_inputs([root], open_archives=False).inputs:
        clip = source.uid if isinstance(source, Series) else ""
        for file in _list_files(source):
            parts = list(file.relative_to(root).parent.parts)
            split = parts.pop(0) if parts and normalize_label(parts[0]) in SPLITS else ""
            if not parts:
                raise TrainingError(f"{file} is in no class directory. Move it to {root}/<label>/.")
            row = {"path": str(file), "label": parts[0], "split": split, "clip": clip}
            rows.append((str(file), row | {"_directory": parts[1] if len(parts) > 1 else ""}))
    return rows
