"""Identifies a file's format by its signature, because extensions are often wrong."""

import re
from typing import Literal

Format = Literal["image", "dicom", "nifti", "video", "zip"]

HEAD_BYTES = 512
GZIP_MAGIC = b"\x1f\x8b"
# Only distinguishes a corrupt image, which is reported, from an unrelated file.
IMAGE_NAME = re.compile(
    r"\.(avif?|bmp|dcm|dicom|gif|heic|ima|jp2|jpe?g|m4v|mkv|mov|mp4|mpe?g|nii(\.gz)?|png|tiff?"
    r"|web[mp]|wmv)$"
)

# DICOM goes first, because its preamble may be a TIFF header.
_SIGNATURES: tuple[tuple[Format, bytes], ...] = (
    ("dicom", rb".{128}DICM|DICM"),
    ("image", rb"\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]|BM.{4}\0{4}|GIF8|RIFF.{4}WEBP"),
    ("zip", rb"PK(\x03\x04|\x05\x06)"),
    ("nifti", rb".{344}n\+1\0|.{4}n\+2\0"),
    ("video", rb".{4}(ftyp(?!hei|mif1|avif)|moov|mdat|wide|free)|RIFF.{4}AVI "),
    ("video", rb"\0\0\x01[\xba\xb3]|G.{187}G.{187}G|\x1aE\xdf\xa3|0&\xb2u"),
    # With no preamble, a file starts with an early element of group 2 or 8.
    ("dicom", rb"[\x02\x08]\0[\0-\x20]\0([A-Z]{2}|..\0\0)|\0\x08\0[\0-\x20][A-Z]{2}"),
)


def identify_format(head: bytes) -> Format | None:
    if head.startswith(GZIP_MAGIC):
        return "nifti"
    return next((name for name, pattern in _SIGNATURES if re.match(pattern, head, re.DOTALL)), None)
