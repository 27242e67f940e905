"""ZIP archives of studies, on disk, in memory and as uploads."""

import io
import pickle
import zipfile

import numpy as np
import pytest

from lungserve import Series, TooLargeError, UnreadableError, find_inputs
from lungserve.imaging import limits
from lungserve.imaging.decoding import decode, get_source_path
from lungserve.imaging.memory_files import MemoryFile, find_inputs_in_memory
from support.images import (
    assert_same_frame,
    encode_ct_slice,
    encode_dicom,
    encode_image,
    make_ct_phantom,
)

VOLUME = np.stack([make_ct_phantom(seed=seed) for seed in range(5)])


def encode_zip(files, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def make_disc_files(separator="/"):
    coronal = {"series": "1.2.4", "ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
    files = {
        **{f"DICOM/SE1/IM{9 - z}": encode_ct_slice(VOLUME[z], z) for z in range(5)},
        **{f"DICOM/SE2/IM{z}": encode_ct_slice(VOLUME[z], z, **coronal) for z in range(2)},
        "DICOM/SE0/IM0": encode_ct_slice(VOLUME[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]),
        "DICOMDIR": encode_dicom(np.zeros((8, 8), np.uint8)),
        "autorun.inf": b"[autorun]",
        "viewer/logo.png": encode_image(np.eye(64, dtype=np.uint8) * 255, "PNG"),
        "viewer/plugins.zip": encode_zip({"readme.txt": b"text"}),
        "__MACOSX/DICOM/SE1/._IM5": b"\0\5\26\7",
    }
    return {name.replace("/", separator): data for name, data in files.items()}


def assert_is_the_volume(source):
    actual, expected = (
        [frame.pixels for frame in decode(item).frames] for item in (source, VOLUME)
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("separator", ["/", "\\"])
def test_disc_is_decoded_from_any_source(tmp_path, compression, separator):
    data = encode_zip(make_disc_files(separator), compression)
    (path := tmp_path / "download").write_bytes(data)
    for source in (data, stream := io.BytesIO(data), path):
        assert_is_the_volume(source)
    assert not stream.closed
    assert list(tmp_path.iterdir()) == [path]


def test_find_inputs_searches_archives(tmp_path):
    (path := tmp_path / "study.zip").write_bytes(encode_zip(make_disc_files()))
    (tmp_path / "letter.docx").write_bytes(
        encode_zip({"a.png": make_disc_files()["viewer/logo.png"]})
    )
    for found in (find_inputs([path]), find_inputs([tmp_path])):
        assert [series.uid for series in found.inputs] == ["1.2.3", "1.2.4"]
        assert get_source_path(found.inputs[0]) == f"{path}/DICOM/SE1"
        assert f"{path}/viewer/logo.png" in map(str, found.strays)
        assert_is_the_volume(pickle.loads(pickle.dumps(found.inputs[0])))
    assert not find_inputs([tmp_path], open_archives=False).inputs


def test_archive_of_images_yields_each_image(tmp_path, xray_image):
    files = {"a.png": encode_image(xray_image, "PNG"), "b.tif": encode_image(xray_image, "TIFF")}
    (path := tmp_path / "images.zip").write_bytes(encode_zip(files))
    inputs = find_inputs([path]).inputs
    assert list(map(get_source_path, inputs)) == [f"{path}/{name}" for name in files]
    for member in inputs:
        assert_same_frame(member, xray_image)
    with pytest.raises(UnreadableError, match=r"ZIP archive of 2 inputs \(a.png, b.tif\)"):
        decode(path)


def test_uploaded_archives_yield_their_applicable_inputs(xray_image):
    views = {
        f"../../{view}": encode_dicom(xray_image, Modality="DX", ViewPosition=view)
        for view in ("LL", "PA")
    }
    uploads = [
        MemoryFile("ct.ZIP", encode_zip(make_disc_files())),
        MemoryFile("xray.zip", encode_zip(views)),
    ]
    (series, frontal), skipped = find_inputs_in_memory(uploads)
    assert isinstance(series, Series)
    assert_is_the_volume(series)
    assert get_source_path(frontal) == "xray.zip/PA"
    assert_same_frame(frontal, xray_image, within=0.02)
    assert {"xray.zip/LL", "ct.ZIP/DICOM/SE2/IM0"} <= set(skipped)
    assert len(find_inputs_in_memory(uploads[:1])[0]) == 1


def test_identical_dicom_files_count_once(xray_image):
    data = encode_dicom(xray_image, Modality="DX")
    assert_same_frame(encode_zip({"DICOM/IM1": data, "EXPORT/IM1": data}), data)


def set_encrypted_flag(data):
    offset = data.index(b"PK\1\2") + 8
    return data[:offset] + b"\1" + data[offset + 1 :]


@pytest.mark.parametrize(
    ("encode", "cause"),
    [
        (lambda files: encode_zip(files)[:-200], "truncated ZIP archive"),
        (lambda files: set_encrypted_flag(encode_zip(files)), "encrypted"),
        (lambda files: encode_zip(files, zipfile.ZIP_BZIP2), "other than by Deflate"),
        (lambda files: encode_zip({"inner.zip": encode_zip(files)}), "inside another"),
        (lambda _: encode_zip({"report.txt": b"text"}), "contains no image"),
        (lambda _: encode_zip({}), "contains no image"),
    ],
)
def test_unusable_archive_is_reported(tmp_path, encode, cause):
    data = encode(make_disc_files())
    (path := tmp_path / "study.zip").write_bytes(data)
    for (source,) in (
        find_inputs([path]).inputs,
        find_inputs_in_memory([MemoryFile("a.zip", data)])[0],
    ):
        with pytest.raises(UnreadableError, match=cause):
            decode(source)


def test_corrupt_member_fails_its_checksum():
    data = bytearray(encode_zip(make_disc_files(), zipfile.ZIP_STORED))
    data[20_000] ^= 1
    with pytest.raises(UnreadableError, match=r"IM9.*CRC"):
        decode(data)


@pytest.mark.parametrize(
    ("limit", "value"),
    [("MAX_ARCHIVE_FILES", 5), ("MAX_BYTES", 300_000), ("MAX_BUFFER_BYTES", 9_999)],
)
def test_archive_limits(monkeypatch, limit, value):
    data = encode_zip(make_disc_files())
    monkeypatch.setattr(limits, limit, value)
    assert len(data) < limits.MAX_BYTES
    with pytest.raises(TooLargeError, match="limit"):
        decode(data)


def test_oversized_central_directory_is_rejected_without_parsing():
    data = encode_zip({"a": b"text"})
    with pytest.raises(TooLargeError, match="more files than"):
        decode(data[:-10] + (2**25).to_bytes(4, "little") + data[-6:])
