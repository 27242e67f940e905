"""Reads DICOM headers and their attributes, without the pixel data."""

import io
import re
import zlib
from pathlib import Path
from typing import BinaryIO

import pydicom
from pydicom import Dataset, uid
from pydicom.filereader import read_dataset, read_preamble

from lungserve.errors import TooLargeError
from lungserve.imaging.dicom.applicability import check_applicable
from lungserve.imaging.dicom.attributes import get_frame_count, get_frame_item, get_strings
from lungserve.imaging.dicom.attributes import get_numbers as get_numbers
from lungserve.imaging.discovery import SeriesKey
from lungserve.model_card import Modality

MANUFACTURER = "lungserve"

_MAX_INFLATED_BYTES = 100 * 2**20
_MODALITIES: dict[str, Modality] = {
    "CR": "xray",
    "DX": "xray",
    "RG": "xray",
    "CT": "ct",
    "US": "ultrasound",
}
_MODALITY_BY_SOP_CLASS = {
    "CT Image": "CT",
    "MR Image": "MR",
    "Ultrasound": "US",
    "Computed Radiography": "CR",
    "Digital X-Ray": "DX",
}
# Whole ImageType values, because ordinary slices have values such as LOW DOSE.
_AUXILIARY_IMAGE_TYPE = re.compile(
    r"SCREEN SAVE|(CT )?DOSE( ?(INFO|REPORT|RECORD|SUMMARY|SCREEN)\w*)?|.* PROT(OCOL)?"
)


def read_header(stream: BinaryIO) -> tuple[Dataset, BinaryIO]:
    """Parse up to the pixels, and return a stream positioned at their element."""
    stream.seek(0)
    if stream.read(4) != b"DICM" or stream.read(128)[-4:] == b"DICM":
        stream.seek(0)
        read_preamble(stream, force=True)
    else:
        stream.seek(4)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
    syntax = meta.get("TransferSyntaxUID") or _detect_transfer_syntax(stream)
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        stream, syntax = _inflate(stream), uid.ExplicitVRLittleEndian
    header = read_dataset(
        stream,
        is_implicit_VR=syntax == uid.ImplicitVRLittleEndian,
        is_little_endian=syntax != uid.ExplicitVRBigEndian,
        stop_when=lambda tag, *_: tag in (0x7FE00008, 0x7FE00009, 0x7FE00010),
    )
    header.file_meta = pydicom.FileMetaDataset(meta)
    header.file_meta.TransferSyntaxUID = syntax
    return header, stream


def get_group_key(stream: BinaryIO, *, alone: Path) -> Path | SeriesKey | None:
    """Return a CT slice's series, `alone` for any other image, or None for a non-image."""
    header, _ = read_header(stream)
    if is_non_image(header) or is_own_result(header):
        return None
    if _get_modality_code(header) == "CT" and _is_auxiliary_ct_image(header):
        return None
    is_slice = _get_modality_code(header) == "CT" and get_frame_count(header) == 1
    return identify_series(header) if is_slice and header.get("SeriesInstanceUID") else alone


def identify_series(header: Dataset) -> SeriesKey:
    patient = "PatientID" if header.get("PatientID") else "PatientName"
    keywords = (patient, "IssuerOfPatientID", "StudyInstanceUID", "SeriesInstanceUID")
    return SeriesKey(*(str(header.get(keyword) or "") for keyword in keywords))


def is_non_image(header: Dataset) -> bool:
    """A report, a waveform or a directory, as opposed to an image that lost its pixels."""
    name = _get_sop_class_name(header)
    return "Rows" not in header and "Storage" in name and "Image" not in name


def is_own_result(header: Dataset) -> bool:
    """A heat map that lungserve has put into the study, which must not be classified."""
    return MANUFACTURER in (header.get("Manufacturer"), header.get("ManufacturerModelName"))


def get_modality(header: Dataset) -> Modality | None:
    """Return the modality that the tags state. Raise if they rule out a frontal chest."""
    code = _get_modality_code(header)
    check_applicable(header, code, _get_sop_class_name(header))
    return _MODALITIES.get(code)


def is_localizer(header: Dataset, index: int = 0) -> bool:
    frame_type = get_frame_item(header, index, "CTImageFrameTypeSequence").get("FrameType")
    return "LOCALIZER" in str(frame_type or header.get("ImageType", "")).upper()


def _is_auxiliary_ct_image(header: Dataset) -> bool:
    """Detect what a CT scanner saves beside the slices: localizers, dose and protocol pages."""
    values = [value.replace("_", " ") for value in get_strings(header, "ImageType")]
    is_page = "AXIAL" not in values and any(map(_AUXILIARY_IMAGE_TYPE.fullmatch, values))
    return is_page or is_localizer(header)


def _get_modality_code(header: Dataset) -> str:
    name = _get_sop_class_name(header)
    implied = next((code for words, code in _MODALITY_BY_SOP_CLASS.items() if words in name), "")
    code = str(header.get("Modality") or "").strip().upper()
    return implied if code in ("", "OT", "SC") else code


def _get_sop_class_name(header: Dataset) -> str:
    sop_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    return uid.UID(sop_class or "").name


def _detect_transfer_syntax(stream: BinaryIO) -> uid.UID:
    start = stream.read(6)
    stream.seek(-len(start), io.SEEK_CUR)
    if not start[4:].isalpha():
        return uid.ImplicitVRLittleEndian
    return uid.ExplicitVRLittleEndian if start[0] else uid.ExplicitVRBigEndian


def _inflate(stream: BinaryIO) -> BinaryIO:
    # pydicom would inflate without a bound before the header can be checked.
    inflater, inflated = zlib.decompressobj(-zlib.MAX_WBITS), io.BytesIO()
    while chunk := stream.read(2**14):
        inflated.write(inflater.decompress(chunk))
        if inflated.tell() > _MAX_INFLATED_BYTES:
            raise TooLargeError(f"inflates past the limit of {_MAX_INFLATED_BYTES // 2**20} MiB.")
    inflated.seek(0)
    return inflated
