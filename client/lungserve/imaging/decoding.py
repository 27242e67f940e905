"""Decodes a path, bytes, a file object or an array to upright grayscale frames."""

import importlib
import io
import os
import zipfile
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from lungserve.errors import UnreadableError
from lungserve.imaging import limits
from lungserve.imaging.archives import ArchiveMember, OpenArchive, buffer_if_archived
from lungserve.imaging.decoders import arrays, formats
from lungserve.imaging.discovery import Found, Series, find_inputs, find_inputs_in_archive
from lungserve.imaging.error_context import translate_decoder_errors
from lungserve.imaging.frames import DecodedInput, DecodeOptions
from lungserve.model_card import Preprocessing
from lungserve.utils.types import Array

type Source = (
    str
    | os.PathLike[str]
    | bytes
    | bytearray
    | memoryview
    | BinaryIO
    | Array
    | Series
    | ArchiveMember
    | DecodedInput
)

# Imported on first use: pydicom, PyAV and nibabel together take longer than a prediction.
_DECODER_MODULES = {
    "image": "decoders.images",
    "dicom": "dicom.decoder",
    "nifti": "decoders.nifti",
    "video": "decoders.video",
}


def decode(
    source: Source, preprocessing: Preprocessing | None = None, *, is_ct: bool = False
) -> DecodedInput:
    """Decode `source` to downscaled frames.

    Args:
        source: An input, or a directory or ZIP archive that contains exactly one.
        preprocessing: Matters only if it asks for N-CLAHE before downscaling.
        is_ct: Sample a stack of frames as a volume even if the file does not say that it is CT.

    Raises:
        InputError: Names `source` and the cause, whatever a decoder raised.
    """
    if isinstance(source, DecodedInput):
        return source
    source_types = (
        str,
        os.PathLike,
        bytes,
        bytearray,
        memoryview,
        np.ndarray,
        Series,
        ArchiveMember,
    )
    if not (isinstance(source, source_types) or hasattr(source, "read")) or isinstance(
        source, io.TextIOBase
    ):
        raise TypeError(
            f"expected a path, bytes, a binary file or an array, not {type(source).__name__}"
        )
    source = buffer_if_pipe(source)
    with translate_decoder_errors(get_source_name(source)):
        return _decode_source(source, DecodeOptions(preprocessing, is_ct))


def buffer_if_pipe(source: Source) -> Source:
    """Return a source that can be decoded more than once. A pipe is read into memory."""
    with translate_decoder_errors(get_source_name(source)):
        if isinstance(source, str | os.PathLike):
            if Path(source).is_file() or Path(source).is_dir():
                return source
            with Path(source).open("rb") as stream:
                return _buffer_stream(stream)
        is_stream = hasattr(source, "read") and not isinstance(source, io.TextIOBase)
        if is_stream and not (hasattr(source, "seekable") and source.seekable()):
            return _buffer_stream(cast(BinaryIO, source))
        return source


def get_source_path(source: Source) -> str | None:
    if isinstance(source, Series):
        return str(source.directory)
    if isinstance(source, ArchiveMember):
        return str(source)
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    name = getattr(source, "name", None)
    return name if isinstance(name, str) else None


def get_series_uid(source: Source) -> str | None:
    return source.uid if isinstance(source, Series) else None


def get_source_name(source: Source) -> str:
    return Path(get_source_path(source) or "").name or "The input"


def _decode_source(source: Source, options: DecodeOptions) -> DecodedInput:
    assert not isinstance(source, DecodedInput)
    if isinstance(source, np.ndarray):
        return arrays.decode(source, options)
    if isinstance(source, Series):
        from lungserve.imaging.dicom.decoder import decode_series

        return decode_series(source.files, options)
    if isinstance(source, bytes | bytearray | memoryview):
        return _decode_stream(io.BytesIO(source), options)
    if not isinstance(source, str | os.PathLike | ArchiveMember):
        return _decode_stream(source, options)
    path = source if isinstance(source, ArchiveMember) else Path(source)
    if isinstance(path, Path) and path.is_dir():
        return _decode_source(_get_single_input(find_inputs([path]), "a directory"), options)
    with path.open("rb") as stream:
        return _decode_stream(stream, options)


def _get_single_input(found: Found, container: str) -> Source:
    if not found.inputs:
        raise UnreadableError(f"is {container} that contains no image.")
    if len(found.inputs) > 1:
        names = ", ".join(
            "a CT series" if isinstance(item, Series) else item.name for item in found.inputs[:5]
        )
        raise UnreadableError(
            f"is {container} of {len(found.inputs)} inputs ({names}); expected one. "
            "Pass find_inputs([path]).inputs to predict_many."
        )
    return found.inputs[0]


def _buffer_stream(pipe: BinaryIO) -> BinaryIO:
    buffer = io.BytesIO()
    buffer.name = get_source_path(pipe) or ""
    while chunk := pipe.read(2**20):
        buffer.write(chunk)
        limits.check_bytes(buffer.tell())
    return buffer


def _decode_stream(stream: BinaryIO, options: DecodeOptions) -> DecodedInput:
    is_archived = isinstance(stream, zipfile.ZipExtFile)
    stream = buffer_if_archived(stream)
    limits.check_bytes(stream.seek(0, io.SEEK_END))
    stream.seek(0)
    head = stream.read(formats.HEAD_BYTES)
    stream.seek(0)
    format_name = formats.identify_format(head)
    if format_name is None:
        raise UnreadableError(
            "is not in a known format: PNG, JPEG, TIFF, BMP, WebP, GIF, DICOM, NIfTI, "
            "MP4, MOV, AVI, MPEG or ZIP."
        )
    if format_name == "zip":
        if is_archived:
            raise UnreadableError("is a ZIP archive inside another. Extract it first.")
        archive = OpenArchive(stream, get_source_path(stream) or "")
        found = find_inputs_in_archive(cast(Path, archive), applicable_only=True)
        return _decode_source(_get_single_input(found, "a ZIP archive"), options)
    decoder = importlib.import_module(f"{__package__}.{_DECODER_MODULES[format_name]}")
    return cast(DecodedInput, decoder.decode(stream, options))
