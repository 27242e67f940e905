"""Encodes results as DICOM files, for the PACS service and for `predict --dicom-out`."""

import hashlib
import io
from pathlib import Path
from typing import Literal, NamedTuple

from pydicom import Dataset

from lungserve import Prediction, Series
from lungserve.utils.atomic_io import write_file_atomically
from lungserve_gateway.outputs.dicom_result import DicomResult
from lungserve_gateway.outputs.dicom_sc import build_capture
from lungserve_gateway.outputs.dicom_source import DicomSource, derive_uid
from lungserve_gateway.outputs.dicom_sr import build_report

type ObjectKind = Literal["report", "capture"]
OBJECT_KINDS: tuple[ObjectKind, ...] = ("report", "capture")
_CREATION_TIME_KEYWORDS = (
    *("InstanceCreationDate", "InstanceCreationTime", "ContentDate", "ContentTime"),
    *("DateOfSecondaryCapture", "TimeOfSecondaryCapture"),
)


class EncodedObject(NamedTuple):
    """`file_name` reveals nothing about the patient."""

    sop_instance_uid: str
    file_name: str
    data: bytes


def encode_result(result: DicomResult, kind: ObjectKind) -> EncodedObject:
    """Build one object. Its SOP Instance UID is a hash of all attributes but the creation time."""
    dataset = build_report(result) if kind == "report" else build_capture(result)
    for equipment in dataset.get("ContributingEquipmentSequence", []):
        equipment.pop("ContributionDateTime", None)
    times = [dataset[keyword] for keyword in _CREATION_TIME_KEYWORDS if keyword in dataset]
    for element in times:
        del dataset[element.tag]
    digest = hashlib.sha256(_encode_dataset(dataset)).hexdigest()[:32]
    for element in times:
        dataset.add(element)
    dataset.SOPInstanceUID = derive_uid(digest)
    return EncodedObject(dataset.SOPInstanceUID, f"{digest}.{kind}.dcm", _encode_dataset(dataset))


class DicomWriter:
    """Writes results into `directory`, which it creates. Only their owner can read them."""

    def __init__(self, directory: Path, operating_point: str) -> None:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        self._directory, self._operating_point = directory, operating_point

    def write_result(self, source: Path | Series, prediction: Prediction) -> list[str]:
        """Return the paths of the report and the capture.

        Raises:
            NoStudyError: `source` is not DICOM, or does not belong to exactly one study.
            OSError: The directory is not writable.
        """
        result = DicomResult(DicomSource.read(source), prediction, self._operating_point)
        objects = [encode_result(result, kind) for kind in OBJECT_KINDS]
        for encoded in objects:
            write_file_atomically(self._directory / encoded.file_name, encoded.data, 0o600)
        return [str(self._directory / encoded.file_name) for encoded in objects]


def _encode_dataset(dataset: Dataset) -> bytes:
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()
