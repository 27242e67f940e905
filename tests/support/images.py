"""Images, DICOM files and clips, generated for tests."""

import io

import av
import cv2
import imagecodecs
import numpy as np
from PIL import Image
from pydicom import Dataset, FileMetaDataset, encaps, uid

from lungserve.imaging.decoding import decode

AXIAL = [1, 0, 0, 0, 1, 0]
# For voxels indexed [column, row, slice].
LPS_AFFINE = np.diag([-0.7, -0.7, 5, 1])


def decode_single_frame(source):
    """Return the downscaled pixels of an input that has one frame."""
    (frame,) = decode(source).frames
    return frame.pixels


def assert_same_frame(source, reference, within=0):
    actual, expected = decode_single_frame(source), decode_single_frame(reference)
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).mean() <= within


def encode_image(image, format_name, **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        buffer, format_name, **options
    )
    return buffer.getvalue()


def make_striped_image(label, rng):
    y, x = np.mgrid[:96, :96] / rng.uniform(1.6, 2.4)
    wave = {"normal": np.sin(x), "pneumonia": np.sin(y), "covid": np.sin(x) * np.sin(y)}[label]
    return np.clip(128 + 80 * wave + rng.normal(0, 12, wave.shape), 0, 255).astype(np.uint8)


def make_ct_phantom(lungs=True, seed=0):
    """An axial chest in Hounsfield units, asymmetric in both axes."""
    hu = np.full((128, 160), -1000, np.int16)
    cv2.ellipse(hu, (80, 64), (70, 50), 0, 0, 360, 40, -1)
    cv2.circle(hu, (80, 100), 8, 700, -1)
    if lungs:
        cv2.ellipse(hu, (48, 62), (22, 34), 0, 0, 360, -850, -1)
        cv2.ellipse(hu, (112, 66), (16, 26), 0, 0, 360, -850, -1)
    return hu + np.random.default_rng(seed).integers(0, 30, hu.shape, np.int16)


def make_dicom_item(**attributes):
    item = Dataset()
    item.update(attributes)
    return item


def make_dicom_dataset(pixels, photometric="MONOCHROME2", bits=None, **attributes):
    dataset = make_dicom_item(SOPClassUID=uid.SecondaryCaptureImageStorage)
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(pixels, photometric, bits or 8 * pixels.itemsize)
    dataset.update(attributes)
    return dataset


def encode_dataset(dataset, **options):
    buffer = io.BytesIO()
    dataset.save_as(buffer, **(options or {"enforce_file_format": True}))
    return buffer.getvalue()


def encode_dicom(*arguments, **attributes):
    return encode_dataset(make_dicom_dataset(*arguments, **attributes))


def encode_encapsulated(dataset, syntax, frames):
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = encaps.encapsulate(frames)
    dataset["PixelData"].VR = "OB"
    return encode_dataset(dataset)


def encode_rle_segments(segments):
    offsets = np.cumsum([64, *map(len, segments[:-1])])
    header = np.pad([len(segments), *offsets], (0, 15 - len(segments))).astype("<u4")
    return header.tobytes() + b"".join(segments)


def compress_frame(pixels, syntax, precision=None):
    """Compress one frame without pydicom's plug-ins, which the client does not install."""
    precision = precision or 8 * pixels.itemsize
    if syntax == uid.RLELossless:
        big_endian = pixels.astype(pixels.dtype.newbyteorder(">"), order="C")
        planes = big_endian.view(np.uint8).reshape(pixels.shape[0] * pixels.shape[1], -1).T
        segments = [imagecodecs.packbits_encode(plane.tobytes()) for plane in planes]
        return encode_rle_segments([segment + bytes(len(segment) % 2) for segment in segments])
    if syntax in (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K):
        return imagecodecs.htj2k_encode(pixels, bitspersample=precision, reversible=True)
    if syntax in uid.JPEG2000TransferSyntaxes:
        return imagecodecs.jpeg2k_encode(
            pixels, codecformat="j2k", bitspersample=precision, reversible=True
        )
    unsigned = pixels.view(f"u{pixels.itemsize}") & (2**precision - 1)
    if syntax in uid.JPEGLSTransferSyntaxes:
        return imagecodecs.jpegls_encode(unsigned, bitspersample=precision, spiff=False)
    is_lossless = syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1)
    options = {"lossless": True} if is_lossless else {"level": 100}
    return imagecodecs.jpeg8_encode(unsigned, bitspersample=precision, **options)


def encode_compressed_dicom(pixels, syntax, photometric="MONOCHROME2", bits=None, **attributes):
    dataset = make_dicom_dataset(pixels, photometric, bits, **attributes)
    return encode_encapsulated(dataset, syntax, [compress_frame(pixels, syntax, bits)])


def encode_ct_slice(hu, z=0, series="1.2.3", **attributes):
    tags = {
        "Modality": "CT",
        "SOPClassUID": uid.CTImageStorage,
        "SeriesInstanceUID": series,
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
        "ImageOrientationPatient": AXIAL,
        "ImagePositionPatient": [0, 0, z],
    }
    return encode_dicom(np.maximum(hu + 1024, 0).astype(np.uint16), **tags | attributes)


def write_clip(path, frames, codec="mpeg4", codec_options=None, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = None
        for frame in frames:
            if stream is None:
                stream = container.add_stream(
                    codec, rate=25, width=frame.shape[1], height=frame.shape[0], bit_rate=2_000_000
                )
                stream.codec_context.options = codec_options or {}
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
        container.mux(stream.encode())
    return path
