"""Exports confirmed cases as a manifest and images, for `lungserve evaluate` and `train`."""

import hmac
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from lungserve.utils.atomic_io import commit_directory, create_staging_directory
from lungserve_gateway.history.cases import Case
from lungserve_gateway.history.errors import CaseNotFoundError, HistoryError
from lungserve_gateway.history.store import History
from lungserve_gateway.outputs.csv import encode_csv

_MANIFEST_NAME = "manifest.csv"
_COLUMNS = ("path", "label", "patient", "modality", "source", "clip", "split")
# In order of precedence: a patient who was in two splits goes to the earlier one.
_SPLIT_WEIGHTS = {"train": 3, "val": 1, "test": 1}


class Exclusion(StrEnum):
    NO_PATIENT = "no patient ID, without which a patient could be in two splits; add it to the case"
    BURNED_IN_TEXT = "the pixels may show the patient's name; check, then pass --with-lettering"
    CONFLICT = "one image with different diagnoses or patients; correct or delete one case"
    DUPLICATE = "a duplicate of an exported image"


@dataclass(frozen=True, slots=True)
class CaseSelection:
    """The cases to export, and the IDs of the others by reason."""

    cases: list[Case]
    excluded: dict[Exclusion, list[str]]


def select_cases(confirmed: Iterable[Case], *, allow_burned_in_text: bool = False) -> CaseSelection:
    excluded: dict[Exclusion, list[str]] = defaultdict(list)
    cases_by_digest: dict[str, list[Case]] = defaultdict(list)
    for case in confirmed:
        if not case.patient:
            excluded[Exclusion.NO_PATIENT].append(case.id)
        elif case.lettered and not allow_burned_in_text:
            excluded[Exclusion.BURNED_IN_TEXT].append(case.id)
        else:
            cases_by_digest[case.digest].append(case)
    cases = []
    for duplicates in cases_by_digest.values():
        ids = [case.id for case in duplicates]
        if len({(case.diagnosis, normalize_patient_id(case.patient)) for case in duplicates}) > 1:
            excluded[Exclusion.CONFLICT] += ids
        else:
            cases.append(duplicates[0])
            excluded[Exclusion.DUPLICATE] += ids[1:]
    return CaseSelection(cases, {reason: ids for reason, ids in excluded.items() if ids})


def normalize_patient_id(patient: str) -> str:
    return unicodedata.normalize("NFKC", patient).casefold()


def assign_splits(cases: Sequence[Case], previous: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return a split for each patient, stratified by modality and diagnosis.

    A patient in `previous` keeps that split, so that no later test set has a training patient.
    """
    splits: dict[str, str] = {}
    for patient, split in sorted(previous, key=lambda pair: list(_SPLIT_WEIGHTS).index(pair[1])):
        splits.setdefault(normalize_patient_id(patient), split)
    strata: dict[tuple[str, str | None], set[str]] = defaultdict(set)
    # Case IDs are hashes, so this order is pseudorandom.
    shuffled = sorted(cases, key=lambda case: case.id)
    rank = {normalize_patient_id(case.patient): index for index, case in enumerate(shuffled)}
    for case in shuffled:
        strata[case.modality, case.diagnosis].add(normalize_patient_id(case.patient))
    for patients in sorted(strata.values(), key=len):
        counts = Counter(splits[patient] for patient in patients if patient in splits)
        for patient in sorted(patients - splits.keys(), key=rank.__getitem__):
            splits[patient] = min(_SPLIT_WEIGHTS, key=lambda key: counts[key] / _SPLIT_WEIGHTS[key])
            counts[splits[patient]] += 1
    return splits


def export_cases(history: History, cases: Sequence[Case], directory: Path) -> Path:
    """Create `directory` atomically, with mode 0700, and return the path of its manifest."""
    if directory.exists():
        raise HistoryError(f"{directory} exists already. Name a new directory.")
    key, stored = history.get_patient_key(), history.get_splits()
    # Cases have pseudonyms too, so that correcting a patient ID moves no image out of training.
    patients = {
        pseudonym: normalize_patient_id(case.patient)
        for case in cases
        for pseudonym in _compute_pseudonyms(key, case)
    }
    splits = assign_splits(
        cases, [(patients[name], stored[name]) for name in patients.keys() & stored]
    )
    history.set_splits({pseudonym: splits[patient] for pseudonym, patient in patients.items()})
    try:
        with create_staging_directory(directory.parent, mode=0o700) as staged:
            _write_dataset(history, cases, splits, staged)
            commit_directory(staged, directory)
    except OSError as error:
        raise HistoryError(f"{directory} cannot be written: {error.strerror}.") from error
    return directory / _MANIFEST_NAME


def _write_dataset(
    history: History, cases: Sequence[Case], splits: dict[str, str], directory: Path
) -> None:
    key, rows = history.get_patient_key(), []
    (directory / "images").mkdir()
    for case in cases:
        try:
            frames = history.get_frames(case.id)
        except CaseNotFoundError:
            continue
        case_name, patient_name = _compute_pseudonyms(key, case)
        split = splits[normalize_patient_id(case.patient)]
        clip = case_name if len(frames) > 1 else ""
        for frame in frames:
            path = f"images/{case_name}-{frame.number:05}.png"
            (directory / path).write_bytes(frame.image)
            rows.append((path, case.diagnosis, patient_name, case.modality, "site", clip, split))
    # Sorted by pseudonym, so that a row's index does not reveal when its patient was scanned.
    (directory / _MANIFEST_NAME).write_bytes(encode_csv([_COLUMNS, *sorted(rows)]))


def _compute_pseudonyms(key: bytes, case: Case) -> tuple[str, str]:
    """Return those of the case and of its patient. A case ID would identify the patient."""
    patient = normalize_patient_id(case.patient)
    return _compute_hmac(key, "case", case.id), _compute_hmac(key, "patient", patient)


def _compute_hmac(key: bytes, kind: str, text: str) -> str:
    # The leading letter keeps a spreadsheet from parsing it as a number.
    return kind[0] + hmac.digest(key, f"{kind}:{text}".encode(), "sha256").hex()[:24]
