"""PNG, JPEG, TIFF, BMP, WebP and GIF, still or animated."""

import logging
from collections.abc import Callable
from functools import lru_cache
from typing import BinaryIO, cast

import cv2
import imagecodecs
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.GifImagePlugin import GifImageFile

from lungserve.errors import TooLargeError, UnreadableError
from lungserve.imaging import limits
from lungserve.imaging.decoders import arrays, jpeg, pages
from lungserve.imaging.decoders.color import to_grayscale
from lungserve.imaging.frames import DecodedInput, DecodeOptions
from lungserve.model_card import WORKING_SIDE
from lungserve.utils.types import Array

# libpng's warnings about color profiles, which are ignored here, would go to standard error.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF")
_PLAIN_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16B", "I;16L")
_EXIF_TRANSFORMS: dict[int, Callable[[Array], Array]] = {
    2: np.fliplr,
    3: lambda gray: np.rot90(gray, 2),
    4: np.flipud,
    5: np.transpose,
    6: lambda gray: np.rot90(gray, -1),
    7: lambda gray: np.rot90(gray, 2).T,
    8: np.rot90,
}


class _PaletteGifImage(GifImageFile):
    """Pillow 13 drops a gray ramp palette, then fails on later frames that have their own."""

    def _is_palette_needed(self, palette: bytes) -> bool:
        return True


def decode(stream: BinaryIO, options: DecodeOptions) -> DecodedInput:
    image = _open_image(stream)
    if image.format == "TIFF":
        return _decode_tiff(stream, options)
    if image.format == "GIF":
        frame_count = pages.count_gif_frames(stream)
        stream.seek(0)
        image = _PaletteGifImage(stream)
    else:
        # A phone's JPEG may hold previews and depth maps as further frames.
        frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    pixel_aspect_ratio = _get_pixel_aspect_ratio(image)
    if frame_count == 1:
        return arrays.decode_stack(
            1,
            lambda _: _decode_still(image, stream),
            options,
            is_signed=False,
            pixel_aspect_ratio=pixel_aspect_ratio,
        )

    # Reaching a frame of an animation takes decoding all frames before it.
    limits.check_frames(frame_count, limits.MAX_CLIP_FRAMES)
    limits.check_voxels(frame_count * image.width * image.height)
    if image.format == "PNG":
        # Pillow's decoder skips the checksums, and verify() leaves the image unusable.
        image.verify()
        image = _open_image(stream)

    def read_frame(index: int) -> Array:
        image.seek(index)
        limits.check_pixels(*image.size)
        return _apply_exif_orientation(_decode_with_pillow(image), image)

    return arrays.decode_stack(
        frame_count, read_frame, options, is_signed=False, pixel_aspect_ratio=pixel_aspect_ratio
    )


def _open_image(stream: BinaryIO) -> Image.Image:
    try:
        image = Image.open(stream, formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise TooLargeError(
            f"has more pixels than the limit of {limits.MAX_PIXELS // 10**6} megapixels."
        ) from error
    except UnidentifiedImageError as error:
        raise UnreadableError("has a corrupt header, or a layout that is not supported.") from error
    limits.check_pixels(*image.size)
    return image


def _decode_tiff(stream: BinaryIO, options: DecodeOptions) -> DecodedInput:
    tiff_pages = pages.TiffPages(stream)
    first_page = _open_image(tiff_pages.open_page(0))

    @lru_cache(maxsize=1)
    def read_page(index: int) -> Array:
        page_stream = tiff_pages.open_page(index)
        return _decode_still(_open_image(page_stream), page_stream)

    return arrays.decode_stack(
        len(tiff_pages),
        read_page,
        options,
        is_signed=first_page.mode in ("I", "F"),
        pixel_aspect_ratio=_get_pixel_aspect_ratio(first_page),
    )


def _get_pixel_aspect_ratio(image: Image.Image) -> float:
    """Return a pixel's height divided by its width, after the EXIF orientation."""
    keys = ("jfif_density", "dpi", "aspect", "resolution")
    horizontal, vertical = next((image.info[key] for key in keys if key in image.info), (1, 1))
    if not (horizontal > 0 and vertical > 0) or horizontal == vertical:
        return 1
    is_transposed = _get_exif_orientation(image) in (5, 6, 7, 8)
    return float(vertical / horizontal if is_transposed else horizontal / vertical)


def _decode_still(image: Image.Image, stream: BinaryIO) -> Array:
    if image.format in ("JPEG", "MPO", "PNG"):
        data, decoder = _read_all(stream), _decode_png if image.format == "PNG" else _decode_jpeg
        return _apply_exif_orientation(decoder(data, image), image)
    if _is_16_bit_color(image):
        return _decode_16_bit_color(_read_all(stream))
    return _apply_exif_orientation(_decode_with_pillow(image), image)


def _read_all(stream: BinaryIO) -> bytes:
    stream.seek(0)
    return stream.read()


def _decode_png(data: bytes, image: Image.Image) -> Array:
    # Faster than Pillow, and it checks the checksums and keeps all 16 bits of a color.
    gray = to_grayscale(imagecodecs.png_decode(data))
    if "exif" not in image.info and b"eXIf" in data[-(2**16) :]:
        # The eXIf chunk follows the pixel data, and Pillow reaches it only by decoding that.
        image.load()
    return gray


def _decode_with_pillow(image: Image.Image) -> Array:
    if image.mode not in _PLAIN_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if image.mode == "F":
        # NaN is valid in Hounsfield units, so the conversion comes after their detection.
        return np.asarray(image)
    gray = to_grayscale(np.asarray(image))
    # Pillow inverts a WhiteIsZero TIFF only up to 8 bits.
    is_negative = (
        image.format == "TIFF"
        and image.mode.startswith("I;16")
        and image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0
    )
    return gray.max() - gray if is_negative else gray


def _decode_jpeg(data: bytes, image: Image.Image) -> Array:
    # The decoder can skip halvings that downscaling would do. One remains in case of a border.
    reduction = max((n for n in (2, 4, 8) if max(image.size) >= 2 * WORKING_SIDE * n), default=1)
    return jpeg.decode(data, image, reduction)


def _is_16_bit_color(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", ())
    return image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in tiles)


def _decode_16_bit_color(tiff: bytes) -> Array:
    # Pillow keeps only the high byte, which leaves 16 gray levels of a 12-bit image.
    pixels = cv2.imdecode(np.frombuffer(tiff, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise UnreadableError("is truncated or corrupt.")
    return to_grayscale(pixels, cv2.COLOR_BGR2GRAY)


def _apply_exif_orientation(gray: Array, image: Image.Image) -> Array:
    # A TIFF's tag is already gone here: its decoder rotates the image while loading.
    transform = _EXIF_TRANSFORMS.get(_get_exif_orientation(image))
    return np.ascontiguousarray(transform(gray)) if transform else gray


def _get_exif_orientation(image: Image.Image) -> int:
    # The base class's method, because PNG's own would decode the pixels.
    return cast(int, Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
