"""Builds a case from a prediction. It keeps only downscaled pixels and a few identifiers."""

import hashlib
from datetime import UTC, datetime
from pathlib import Path, PurePath
from typing import BinaryIO, cast

from pydicom import Dataset, uid

from lungserve import Prediction, Series
from lungserve.imaging.archives import ArchiveMember, OpenArchive
from lungserve.imaging.decoders import formats
from lungserve.imaging.decoding import Source
from lungserve.imaging.dicom.header import read_header
from lungserve.imaging.discovery import find_inputs_in_archive
from lungserve.imaging.memory_files import MemoryFile
from lungserve_gateway.history.cases import Case, Channel, NewCase, StoredFrame, sanitize_text
from lungserve_gateway.outputs.heatmap import encode_png, get_key_frame, render_views


def build_case(source: Source, prediction: Prediction, channel: Channel) -> NewCase:
    """`prediction` must have been made from `source` with `heatmap=True`."""
    key_frame = get_key_frame(prediction)
    overlay = encode_png(render_views(key_frame, prediction.card).overlay)
    frames, digest = [], hashlib.sha256()
    for score in prediction.frame_scores:
        assert score.original is not None
        digest.update(score.original.tobytes())
        heatmap = overlay if score.number == key_frame.number else None
        image = encode_png(score.original)
        frames.append(StoredFrame(number=score.number, image=image, heatmap=heatmap))
    header = _read_dicom_header(source)
    patient, study = (
        sanitize_text(str(header.get(key) or "")) for key in ("PatientID", "StudyInstanceUID")
    )
    # A scan that is sent again has the same ID, so deleting its case leaves no duplicate.
    identity = repr(
        (digest.hexdigest(), patient, study, prediction.model.name, prediction.model.version)
    )
    file_name = "" if isinstance(source, Series) else PurePath(prediction.path or "").name
    case = Case(
        id=hashlib.sha256(identity.encode()).hexdigest()[:32],
        time=datetime.now(UTC),
        channel=channel,
        name=sanitize_text(file_name),
        patient=patient,
        accession=sanitize_text(str(header.get("AccessionNumber") or "")),
        study_uid=study,
        modality=prediction.modality,
        label=prediction.label,
        probabilities=prediction.probabilities,
        warnings=list(prediction.warnings),
        model_name=prediction.model.name,
        model_version=prediction.model.version,
        frames=len(frames),
        digest=digest.hexdigest(),
        lettered=_may_have_burned_in_text(header, prediction),
    )
    return NewCase(case=case, frames=frames)


def _read_dicom_header(source: Source | MemoryFile) -> Dataset:
    """Return an empty data set if `source` is not DICOM."""
    if isinstance(source, Series):
        return _read_dicom_header(source.files[0])
    if isinstance(source, str | Path | ArchiveMember | MemoryFile):
        with (Path(source) if isinstance(source, str) else source).open("rb") as file:
            return _read_dicom_header(file)
    stream = cast(BinaryIO, source)
    stream.seek(0)
    format_name = formats.identify_format(stream.read(formats.HEAD_BYTES))
    if format_name == "zip":
        archive = cast(Path, OpenArchive(stream, ""))
        return _read_dicom_header(find_inputs_in_archive(archive, applicable_only=True).inputs[0])
    return read_header(stream)[0] if format_name == "dicom" else Dataset()


def _may_have_burned_in_text(header: Dataset, prediction: Prediction) -> bool:
    # Ultrasound machines and screen captures burn in the patient's name, but seldom set the tag.
    # An input that is not DICOM may be a screenshot of a viewer.
    if annotation := str(header.get("BurnedInAnnotation") or "").upper():
        return annotation != "NO"
    is_capture = str(header.get("SOPClassUID")).startswith(uid.SecondaryCaptureImageStorage)
    return not header or is_capture or prediction.modality == "ultrasound"
