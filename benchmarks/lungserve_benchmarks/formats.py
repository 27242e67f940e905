"""Generates an input in each supported format."""

import io
from collections.abc import Buffer, Callable
from functools import partial
from pathlib import Path

import av
import cv2
import imagecodecs
import nibabel
import numpy as np
import pydicom
from pydicom import Dataset, FileMetaDataset, encaps, uid

from lungserve.utils.types import Array
from lungserve_loadtest.workload import examples

_ENCODERS: dict[str, tuple[str, Callable[[Array], Buffer]]] = {
    "JPEG lossless": (
        uid.JPEGLosslessSV1,
        lambda pixels: imagecodecs.jpeg8_encode(
            pixels, lossless=True, predictor=1, bitspersample=16
        ),
    ),
    "JPEG-LS": (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "JPEG 2000 lossless": (
        uid.JPEG2000Lossless,
        lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="J2K", reversible=True),
    ),
}
_CT_SLICE_COUNT = 500


def write_images(directory: Path) -> dict[str, Path]:
    """Write the 3.6-megapixel example radiograph in each format and transfer syntax."""
    image, original_path = examples.load_radiograph(), examples.find_radiograph_path()
    jpeg, stored = examples.encode_jpeg(image), pydicom.dcmread(original_path).pixel_array
    pixels = (stored.max() - stored).astype(np.uint16)
    build_dx = partial(_build_dataset, pixels, "DX")
    (rle := build_dx()).compress(uid.RLELossless)
    files = {
        "JPEG": jpeg,
        "PNG": cv2.imencode(".png", image)[1].tobytes(),
        "DICOM, uncompressed": _encode_dicom(build_dx()),
        "DICOM, deflated": _encode_dicom(build_dx(), uid.DeflatedExplicitVRLittleEndian),
        "DICOM, JPEG baseline": _encode_dicom(
            _build_dataset(image, "DX"), uid.JPEGBaseline8Bit, jpeg
        ),
        "DICOM, RLE": _encode_dicom(rle),
    }
    for name, (syntax, encode) in _ENCODERS.items():
        files[f"DICOM, {name}"] = _encode_dicom(build_dx(), syntax, bytes(encode(pixels)))
    paths = {name: directory / f"image-{index}" for index, name in enumerate(files)}
    for name, path in paths.items():
        path.write_bytes(files[name])
    return paths | {"DICOM, JPEG 2000 lossy": original_path.with_name("RG1_J2KI.dcm")}


def write_studies(directory: Path) -> dict[str, Path]:
    chest = _make_ct_phantom()
    (series := directory / "series").mkdir()
    dataset = _build_dataset((chest + 1024).astype(np.uint16), "CT")
    dataset.RescaleSlope, dataset.RescaleIntercept = 1, -1024
    dataset.SeriesInstanceUID = uid.generate_uid()
    dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    for index in range(_CT_SLICE_COUNT):
        dataset.SOPInstanceUID, dataset.ImagePositionPatient = uid.generate_uid(), [0, 0, index]
        (series / f"{index}.dcm").write_bytes(_encode_dicom(dataset))
    volume = np.repeat(chest.T[..., np.newaxis], _CT_SLICE_COUNT, axis=2)
    image = nibabel.Nifti1Image(volume, np.diag([-1, -1, 1, 1]))  # type: ignore[no-untyped-call]
    image.to_filename(directory / "ct.nii.gz")
    return {
        "MP4 of 2 s": _write_clip(directory / "short.mp4", 50),
        "MP4 of 30 s": _write_clip(directory / "long.mp4", 750),
        f"CT, {_CT_SLICE_COUNT} DICOM slices": series,
        f"CT, {_CT_SLICE_COUNT} slices of NIfTI": directory / "ct.nii.gz",
    }


def _build_dataset(pixels: Array, modality: str) -> Dataset:
    dataset = Dataset()
    dataset.file_meta, dataset.Modality = FileMetaDataset(), modality
    dataset.SOPClassUID = (
        uid.CTImageStorage if modality == "CT" else uid.SecondaryCaptureImageStorage
    )
    dataset.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize)
    return dataset


def _encode_dicom(dataset: Dataset, syntax: str | None = None, frame: bytes | None = None) -> bytes:
    if syntax:
        dataset.file_meta.TransferSyntaxUID = uid.UID(syntax)
    if frame:
        dataset.PixelData = encaps.encapsulate([frame])
        dataset["PixelData"].VR = "OB"
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def _make_ct_phantom() -> Array:
    """Return an axial chest slice in Hounsfield units."""
    hu = np.full((512, 512), -1000, np.int16)
    cv2.ellipse(hu, (256, 256), (224, 160), 0, 0, 360, (40,), -1)
    for x in (156, 356):
        cv2.ellipse(hu, (x, 250), (68, 108), 0, 0, 360, (-850,), -1)
    return np.asarray(hu + np.random.default_rng(0).integers(0, 30, hu.shape, np.int16))


def _write_clip(path: Path, frame_count: int) -> Path:
    speckle = np.random.default_rng(0).integers(0, 160, (120, 160), np.uint8)
    image: Array = cv2.resize(speckle, (640, 480))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", rate=25, options={"preset": "ultrafast", "g": "50"})
        stream.width, stream.height = 640, 480
        for index in range(frame_count):
            frame = np.roll(image, index, axis=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
        container.mux(stream.encode())
    return path
