"""CT volumes in NIfTI-1 and NIfTI-2, plain or gzipped."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import nibabel
import numpy as np
from isal import igzip

from lungserve.errors import NotApplicableError, TooLargeError, UnreadableError
from lungserve.imaging import ct, limits
from lungserve.imaging.decoders import formats
from lungserve.imaging.decoders.color import to_grayscale
from lungserve.imaging.frames import (
    DecodedInput,
    DecodeOptions,
    Frame,
    VolumeLayout,
    build_volume,
    crop_screenshots,
)
from lungserve.imaging.preprocessing import resample_to_square_pixels
from lungserve.utils.types import Array

# NIfTI's world axes point right, anterior and superior; DICOM's left, posterior and superior.
_TO_DICOM_AXES = np.array([[-1], [-1], [1]])
# Between the qform's and the sform's direction of one axis: about 25 degrees.
_MIN_AXIS_COSINE = 0.9
_MILLIMETERS_PER_UNIT = {1: 1000, 3: 0.001}
_CHUNK_BYTES = 2**22


def decode(stream: BinaryIO, options: DecodeOptions) -> DecodedInput:
    image, stream = _open_image(stream)
    shape = (*image.shape, 1)[:3]
    if math.prod(image.shape) != math.prod(shape) or len(shape) < 3:
        raise UnreadableError(
            f"has the shape {image.shape}; expected one three-dimensional volume."
        )
    axes, voxel_size = _split_affine(image.affine)
    slice_axis = int(np.abs(axes[2]).argmax())
    row_axis, column_axis = (axis for axis in range(3) if axis != slice_axis)
    slice_count = shape[slice_axis]
    limits.check_frames(slice_count, limits.MAX_SLICES)
    limits.check_pixels(shape[column_axis], shape[row_axis])
    limits.check_voxels(math.prod(shape))
    _check_orientation(image)

    voxels = image.dataobj.reshape(shape)
    numbers = {
        number if axes[2, slice_axis] > 0 else slice_count - 1 - number: number
        for number in limits.sample_indices(slice_count, limits.VOLUME_SAMPLES)
    }
    indices = sorted(numbers)
    read_slice = _open_slices(voxels, stream, slice_axis, indices)
    is_hounsfield = ct.is_hounsfield_stack(len(indices), lambda probe: read_slice(indices[probe]))
    if not is_hounsfield and voxels.dtype != np.uint8:
        raise NotApplicableError("is not a CT volume: its values are not Hounsfield units.")

    def render_slices() -> Iterator[Frame]:
        for index in indices:
            gray = to_grayscale(ct.replace_nan_with_air(read_slice(index)))
            gray = ct.apply_lung_window(gray) if is_hounsfield else gray
            gray = resample_to_square_pixels(gray, voxel_size[row_axis] / voxel_size[column_axis])
            orientation = [*axes[:, column_axis], *axes[:, row_axis]]
            yield Frame(numbers[index], ct.orient_upright(gray, orientation))

    unit = _MILLIMETERS_PER_UNIT.get(int(image.header["xyzt_units"]) % 8, 1)
    layout = VolumeLayout(slice_count, float(voxel_size[slice_axis] * unit))
    slices = render_slices() if is_hounsfield else crop_screenshots(render_slices())
    decoded = build_volume(slices, options, layout)
    _check_end(stream, voxels.offset + math.prod(shape) * voxels.dtype.itemsize)
    return decoded


def _split_affine(affine: Array) -> tuple[Array, Array]:
    """Return the voxel axes as unit columns in DICOM's coordinates, and the voxel size."""
    axes = affine[:3, :3] * _TO_DICOM_AXES
    voxel_size = np.linalg.norm(axes, axis=0)
    if not (np.isfinite(voxel_size).all() and voxel_size.all()):
        raise UnreadableError("has an invalid affine: an axis is zero or not finite.")
    return axes / voxel_size, voxel_size


def _check_orientation(image: Any) -> None:
    has_sform, has_qform = image.header["sform_code"], image.header["qform_code"]
    if not (has_sform or has_qform):
        raise UnreadableError("has no patient orientation: it has no sform or qform.")
    if has_sform and has_qform:
        cosines = _split_affine(image.get_sform())[0] * _split_affine(image.get_qform())[0]
        if cosines.sum(axis=0).min() < _MIN_AXIS_COSINE:
            raise UnreadableError(
                "has a qform and an sform that disagree about the patient orientation. "
                "Set both to the correct affine."
            )
    if np.array_equal(image.affine, np.eye(4)):
        raise UnreadableError(
            "has no patient orientation: its affine is the identity matrix, a placeholder. "
            "Save it with the scan's own affine."
        )


def _open_slices(
    voxels: Any, stream: BinaryIO, slice_axis: int, indices: Sequence[int]
) -> Callable[[int], Array]:
    """Return a function that reads the scaled slice at one of `indices` along `slice_axis`."""
    if slice_axis == 2:
        return lambda index: np.asarray(voxels[:, :, index])

    # Each of these slices is spread over the whole file, so all are collected in one pass.
    size_0, size_1, plane_count = voxels.shape
    shape = (len(indices), plane_count, size_0 if slice_axis else size_1)
    plane_bytes = size_0 * size_1 * voxels.dtype.itemsize
    if max(plane_bytes, math.prod(shape) * voxels.dtype.itemsize) > limits.MAX_BUFFER_BYTES:
        raise TooLargeError(
            f"is not stored in axial order, and its slices exceed the limit of "
            f"{limits.MAX_BUFFER_BYTES // 2**20} MiB for such files. Save it in axial order."
        )
    slices = np.empty(shape, voxels.dtype)
    stream.seek(voxels.offset)
    chunk_size = max(1, _CHUNK_BYTES // plane_bytes)
    for start in range(0, plane_count, chunk_size):
        byte_count = min(chunk_size, plane_count - start) * plane_bytes
        if len(data := stream.read(byte_count)) < byte_count:
            raise _build_truncation_error()
        planes = np.frombuffer(data, voxels.dtype).reshape(-1, size_1, size_0)
        slices[:, start : start + chunk_size] = np.moveaxis(planes, 2 - slice_axis, 0)[indices]
    by_index = dict(zip(indices, slices, strict=True))
    if (voxels.slope, voxels.inter) == (1, 0):
        return lambda index: by_index[index].T
    return lambda index: by_index[index].T * np.float64(voxels.slope) + voxels.inter


def _check_end(stream: BinaryIO, end: int) -> None:
    # Seeking backwards would decompress a gzipped file a second time.
    if stream.tell() < end:
        stream.seek(end - 1)
        if not stream.read(1):
            raise _build_truncation_error()
    # Reading past the end makes gzip verify its checksum.
    stream.read(1)


def _build_truncation_error() -> UnreadableError:
    return UnreadableError("is truncated: it holds fewer voxels than its header states.")


def _open_image(stream: BinaryIO) -> tuple[Any, BinaryIO]:
    is_gzipped = stream.read(2) == formats.GZIP_MAGIC
    stream.seek(0)
    if is_gzipped:
        stream = igzip.open(stream, "rb")  # type: ignore[no-untyped-call]
    head = stream.read(formats.HEAD_BYTES)
    stream.seek(0)
    if formats.identify_format(head) != "nifti":
        raise UnreadableError("is a gzip archive, but not of a NIfTI volume. Decompress it first.")
    image_class: Any = nibabel.Nifti2Image if head[4:7] == b"n+2" else nibabel.Nifti1Image
    files = image_class.make_file_map({"image": stream})
    return image_class.from_file_map(files, mmap=False), stream
