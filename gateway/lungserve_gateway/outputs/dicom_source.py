"""The patient, study and instances that a DICOM result refers to."""

import hashlib
import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydicom import Dataset
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement

from lungserve import Series
from lungserve.imaging.decoders import formats
from lungserve.imaging.dicom.attributes import get_numbers
from lungserve.imaging.dicom.header import (
    MANUFACTURER,
    identify_series,
    is_own_result,
    read_header,
)

_UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
# A result must have these attributes, if only empty, even where its source lacks them.
_TYPE_2_KEYWORDS = (
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
)
_OPTIONAL_KEYWORDS = (
    "SpecificCharacterSet",
    "IssuerOfPatientID",
    "IssuerOfPatientIDQualifiersSequence",
    "IssuerOfAccessionNumberSequence",
    "PatientAge",
    "StudyDescription",
)
_TEXT_VRS = ("PN", "LO", "SH")


class NoStudyError(Exception):
    """The input does not belong to exactly one study. The message holds no patient data."""


@dataclass(frozen=True, slots=True)
class DicomSource:
    """`header` is the first instance's. `references` holds each instance's UIDs, by path."""

    header: Dataset
    patient_and_study: Dataset
    references: dict[str, Dataset]
    series_digest: str

    @classmethod
    def read(cls, source: Path | Series) -> Self:
        """Read the headers of `source`, or raise `NoStudyError`."""
        files = source.files if isinstance(source, Series) else (source,)
        references, series_digests = {}, set()
        for file in files:
            header = _read_file_header(file)
            series_digests.add(compute_series_digest(header))
            references[str(file)] = _copy_attributes(header, _UID_KEYWORDS)
        if len(series_digests) > 1:
            raise NoStudyError("Its slices belong to more than one patient or study.")
        header = _read_file_header(files[0])
        patient_and_study = _copy_attributes(header, _TYPE_2_KEYWORDS + _OPTIONAL_KEYWORDS)
        return cls(header, patient_and_study, references, series_digests.pop())

    @property
    def instance_number(self) -> int:
        """The results of several images share a series, and keep the order of those images."""
        number = sum(get_numbers(self.header, "InstanceNumber"))
        return int(number) if len(self.references) == 1 and 1 <= number < 2**31 else 1


def compute_series_digest(header: Dataset) -> str:
    """Return an opaque key of the patient and series, or raise `NoStudyError`."""
    if missing := [keyword for keyword in _UID_KEYWORDS if not header.get(keyword)]:
        raise NoStudyError(f"It has no {missing[0]}.")
    return compute_digest(*identify_series(header))


def compute_digest(*parts: object) -> str:
    """Return 32 hex digits. Stored spools and the UIDs of result series depend on the formula."""
    return hashlib.sha256(json.dumps([str(part) for part in parts]).encode()).hexdigest()[:32]


def derive_uid(*parts: object) -> str:
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, compute_digest(MANUFACTURER, *parts)).int}"


def _read_file_header(file: Path) -> Dataset:
    if not file.is_file():
        raise NoStudyError("It is not a regular file.")
    with file.open("rb") as stream:
        if formats.identify_format(stream.read(formats.HEAD_BYTES)) != "dicom":
            raise NoStudyError("It is not DICOM, so it belongs to no study.")
        header, _ = read_header(stream)
    if is_own_result(header):
        raise NoStudyError("It is itself a result of lungserve.")
    return header


def _copy_attributes(header: Dataset, keywords: tuple[str, ...]) -> Dataset:
    """Copy text as bytes, as decoding would damage a name whose character set is misdeclared."""
    copy = Dataset()
    for keyword in _TYPE_2_KEYWORDS:
        setattr(copy, keyword, None)
    for keyword in keywords:
        if (raw := header.get_item(keyword)) is not None and raw.value:
            vr = dictionary_VR(keyword)
            copy.add(DataElement(keyword, vr, raw.value) if vr in _TEXT_VRS else header[keyword])
    return copy
