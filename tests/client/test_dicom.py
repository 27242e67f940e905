import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.data import get_testdata_file

from lungserve import NotApplicableError
from lungserve.imaging.decoding import decode
from support.images import (
    assert_same_frame,
    decode_single_frame,
    encode_compressed_dicom,
    encode_ct_slice,
    encode_dataset,
    encode_dicom,
    encode_encapsulated,
    encode_image,
    make_ct_phantom,
    make_dicom_dataset,
    make_dicom_item,
)


def to_12_bits(gray):
    return gray.astype(np.uint16) * 16


def make_lut_sequence(values, first=0, bits=16):
    table = make_dicom_item(LUTDescriptor=[len(values), first, bits])
    table["LUTDescriptor"].VR = "US"
    table.add_new("LUTData", "OW", np.asarray(values).astype("<u2").tobytes())
    return [table]


def make_code(value, meaning):
    return [make_dicom_item(CodeValue=value, CodeMeaning=meaning)]


SHUFFLE = np.random.default_rng(0).permutation(256)


def apply_inverse_shuffle(gray):
    """Pixels that make an image only through the table `SHUFFLE`."""
    return np.argsort(SHUFFLE).astype(np.uint16)[gray]


def encode_compressed(gray, syntax):
    return encode_compressed_dicom(to_12_bits(gray), syntax, bits=12)


def encode_in_syntax(gray, syntax, **options):
    dataset = make_dicom_dataset(to_12_bits(gray), bits=12)
    dataset.file_meta.TransferSyntaxUID = syntax
    return encode_dataset(dataset, **options)


def encode_without_file_meta(gray, implicit):
    dataset = make_dicom_dataset(to_12_bits(gray), bits=12)
    del dataset.file_meta
    return encode_dataset(dataset, implicit_vr=implicit, little_endian=True)


def encode_with_unused_bits_set(gray):
    signed = to_12_bits(gray).astype(np.int16) - 2048
    noise = np.random.default_rng(0).integers(0, 16, gray.shape, np.uint16) << 12
    return encode_dicom(
        signed, bits=12, PixelData=(signed.view(np.uint16) & 0xFFF | noise).tobytes()
    )


def encode_palette(gray):
    dataset = make_dicom_dataset(apply_inverse_shuffle(gray).astype(np.uint8), "PALETTE COLOR")
    for color in ("Red", "Green", "Blue"):
        dataset.add_new(f"{color}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        dataset.add_new(
            f"{color}PaletteColorLookupTableData", "OW", (SHUFFLE * 257).astype("<u2").tobytes()
        )
    return encode_dataset(dataset)


ENCODERS = {
    "8-bit": encode_dicom,
    "monochrome1": lambda image: encode_dicom(4095 - to_12_bits(image), "MONOCHROME1", 12),
    "monochrome1 and inverse": lambda image: encode_dicom(
        255 - image, "MONOCHROME1", PresentationLUTShape="INVERSE"
    ),
    "inverse": lambda image: encode_dicom(255 - image, PresentationLUTShape="INVERSE"),
    "presentation table": lambda image: encode_dicom(
        255 - image, PresentationLUTSequence=make_lut_sequence(np.arange(256)[::-1] * 257)
    ),
    "rescale": lambda image: encode_dicom(
        to_12_bits(image), RescaleSlope=0.5, RescaleIntercept=-100
    ),
    "negative slope": lambda image: encode_dicom(
        4095 - to_12_bits(image), RescaleSlope=-1, RescaleIntercept=4095
    ),
    "modality table": lambda image: encode_dicom(
        apply_inverse_shuffle(image), ModalityLUTSequence=make_lut_sequence(SHUFFLE * 257)
    ),
    "window": lambda image: encode_dicom(
        to_12_bits(image) + 1000, WindowCenter=3048, WindowWidth=4096
    ),
    "several windows": lambda image: encode_dicom(
        to_12_bits(image), WindowCenter=[2048, 500], WindowWidth=[4096, 900]
    ),
    "first window off the image": lambda image: encode_dicom(
        to_12_bits(image), WindowCenter=[-900, 2048], WindowWidth=[99, 4096]
    ),
    "zero width": lambda image: encode_dicom(to_12_bits(image), WindowCenter=100, WindowWidth=0),
    "negative width": lambda image: encode_dicom(
        to_12_bits(image), WindowCenter=100, WindowWidth=-5
    ),
    "empty window": lambda image: encode_dicom(to_12_bits(image), WindowCenter="", WindowWidth=""),
    "8-bit window on 12-bit values": lambda image: encode_dicom(
        to_12_bits(image), WindowCenter=128, WindowWidth=256
    ),
    "voi table": lambda image: encode_dicom(
        apply_inverse_shuffle(image) + 300, VOILUTSequence=make_lut_sequence(SHUFFLE * 257, 300)
    ),
    "long 8-bit voi table": lambda image: encode_dicom(
        to_12_bits(image), VOILUTSequence=make_lut_sequence(np.arange(4096) // 16, bits=8)
    ),
    "broken voi table": lambda image: encode_dicom(
        to_12_bits(image), VOILUTSequence=[make_dicom_item()]
    ),
    "signed with spare bits": encode_with_unused_bits_set,
    "rgb": lambda image: encode_dicom(np.dstack([image] * 3), "RGB"),
    "ybr": lambda image: encode_dicom(
        np.dstack([image, np.full_like(image, 128), np.full_like(image, 128)]), "YBR_FULL"
    ),
    "palette": encode_palette,
    "rle": lambda image: encode_compressed(image, uid.RLELossless),
    "jpeg-ls": lambda image: encode_compressed(image, uid.JPEGLSLossless),
    "jpeg 2000": lambda image: encode_compressed(image, uid.JPEG2000Lossless),
    "implicit": lambda image: encode_in_syntax(image, uid.ImplicitVRLittleEndian),
    "deflated": lambda image: encode_in_syntax(image, uid.DeflatedExplicitVRLittleEndian),
    "no preamble": lambda image: encode_dicom(image)[128:],
    "no preamble or mark": lambda image: encode_dicom(image)[132:],
    "no file meta, implicit": lambda image: encode_without_file_meta(image, True),
    "no file meta, explicit": lambda image: encode_without_file_meta(image, False),
}


@pytest.mark.parametrize("encoding", ENCODERS)
def test_every_encoding_decodes_to_same_frame(xray_image, encoding):
    assert_same_frame(ENCODERS[encoding](xray_image), xray_image, within=0.02)


def test_baseline_jpeg(xray_image):
    jpeg = encode_image(xray_image, "JPEG")
    assert_same_frame(
        encode_encapsulated(make_dicom_dataset(xray_image), uid.JPEGBaseline8Bit, [jpeg]),
        jpeg,
        within=0.02,
    )


def test_big_endian_palette_image_matches_pydicom():
    dataset = pydicom.dcmread(get_testdata_file("OBXXXX1A_expb.dcm", download=False))
    pixels = pydicom.pixels.apply_color_lut(dataset.pixel_array, dataset)
    del dataset.ImageType, dataset.SequenceOfUltrasoundRegions
    assert_same_frame(encode_dataset(dataset), pixels, within=1)


def test_narrow_window_is_applied(xray_image):
    expected = np.clip(xray_image, 60, 220)
    assert_same_frame(
        encode_dicom(xray_image, WindowCenter=140.5, WindowWidth=161), expected, within=0.02
    )


def test_padding_is_rendered_black(xray_image):
    stored, expected = to_12_bits(xray_image), xray_image.copy()
    stored[:150, :150], expected[:150, :150] = 60000, 0
    dataset = make_dicom_dataset(stored)
    dataset.add_new("PixelPaddingValue", "US", 60000)
    assert_same_frame(encode_dataset(dataset), expected, within=1)


@pytest.mark.parametrize(
    "tags",
    [
        {},
        {"WindowCenter": 40, "WindowWidth": 400},
        {"Modality": ""},
        {"Modality": "", "SOPClassUID": uid.SecondaryCaptureImageStorage},
    ],
)
def test_ct_always_gets_lung_window(tags):
    hu = make_ct_phantom()
    windowed = np.rint(np.clip((hu + 1350) / 1500, 0, 1) * 255 + 0.01).astype(np.uint8)
    assert_same_frame(encode_ct_slice(hu, **tags), windowed)
    assert_same_frame(hu, windowed)


def test_ct_screen_capture_is_not_windowed_again(xray_image):
    assert_same_frame(encode_dicom(xray_image, Modality="CT"), xray_image, within=0.02)


@pytest.mark.parametrize(
    ("cosines", "stored"),
    [
        ([-1, 0, 0, 0, -1, 0], lambda hu: hu[::-1, ::-1]),
        ([-1, 0, 0, 0, 1, 0], lambda hu: hu[:, ::-1]),
        ([0, 1, 0, -1, 0, 0], lambda hu: np.rot90(hu)),
    ],
)
def test_prone_or_decubitus_slice_is_oriented_upright(cosines, stored):
    rotated = encode_ct_slice(stored(make_ct_phantom()), ImageOrientationPatient=cosines)
    assert np.array_equal(
        decode_single_frame(rotated), decode_single_frame(encode_ct_slice(make_ct_phantom()))
    )


@pytest.mark.parametrize(
    ("tags", "modality"),
    [
        ({"Modality": "DX"}, "xray"),
        ({"Modality": "US"}, "ultrasound"),
        ({"SOPClassUID": uid.ComputedRadiographyImageStorage}, "xray"),
        (
            {"Modality": "DX", "ViewCodeSequence": make_code("272479007", "postero-anterior")},
            "xray",
        ),
        ({"Modality": "DX", "BodyPartExamined": ["CHEST", "ABDOMEN"]}, "xray"),
        ({"Modality": "DX", "BodyPartExamined": "TORAX", "ViewPosition": "AP"}, "xray"),
        ({"Modality": "CT", "BodyPartExamined": "CHESTABDPELVIS"}, "ct"),
        ({"Modality": "US", "BodyPartExamined": "ABDOMEN"}, "ultrasound"),
        ({"Modality": "CT", "ViewCodeSequence": make_code("399061009", "axial")}, "ct"),
        (
            {"Modality": "DX", "AnatomicRegionSequence": make_code("38266002", "Entire body")},
            "xray",
        ),
        ({"Modality": "OT"}, None),
        ({}, None),
    ],
)
def test_modality_from_tags(xray_image, tags, modality):
    assert decode(encode_dicom(xray_image, **tags)).modality == modality


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"Modality": "MR"}, "modality MR"),
        ({"Modality": "US", "ImageType": ["ORIGINAL", "PRIMARY", "THYROID"]}, "thyroid"),
        ({"Modality": "US", "ImageType": ["ORIGINAL", "PRIMARY", "PELVIC"]}, "pelvic"),
        ({"Modality": "US", "ImageType": ["ORIGINAL", "PRIMARY", "FETAL HEART"]}, "fetalheart"),
        *(
            ({"Modality": "US", "BodyPartExamined": part}, part)
            for part in ("SCROTUM", "UTERUS", "PROSTATE", "EYE", "CAROTID", "KIDNEY", "HEART")
        ),
        ({"Modality": "CT", "BodyPartExamined": "HEAD"}, r"HEAD \(BodyPartExamined"),
        ({"Modality": "CT", "BodyPartExamined": "ABDOMEN"}, "ABDOMEN"),
        ({"Modality": "DX", "BodyPartExamined": "LEFT HAND"}, "HAND"),
        ({"Modality": "DX", "BodyPartExamined": ["HAND", "WRIST"]}, "HAND"),
        ({"BodyPartExamined": "C_SPINE"}, "CSPINE"),
        ({"AnatomicRegionSequence": make_code("818982008", "Abdomen and Pelvis")}, "ABDOMENPELVIS"),
        ({"AnatomicRegionSequence": make_code("69536005", "Kopf")}, "HEAD"),
        ({"AnatomicRegionSequence": make_code("70258002", "Ankle joint")}, "ANKLE"),
        ({"AnatomicRegionSequence": make_code("91397008", "Facial bones")}, "FACIAL"),
        ({"Modality": "DX", "ViewCodeSequence": make_code("399061009", "axial")}, "non-frontal"),
        ({"Modality": "DX", "ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "lateral"),
        ({"Modality": "CR", "ViewPosition": "LL"}, "lateral"),
        ({"Modality": "CR", "ViewPosition": "LEFT LATERAL"}, "lateral"),
        ({"Modality": "CR", "ViewPosition": "RLO"}, "oblique"),
        (
            {"Modality": "DX", "ViewCodeSequence": make_code("399173006", "links seitlich")},
            "lateral",
        ),
        ({"Modality": "DX", "ViewCodeSequence": make_code("R-10220", "LAO")}, "oblique"),
        ({"Modality": "DX", "ViewCodeSequence": make_code("X1", "Lateral")}, "lateral"),
        (
            {"Modality": "DX", "PatientOrientation": ["A", "F"]},
            r"lateral view \(PatientOrientation",
        ),
        ({"Modality": "DX", "PresentationIntentType": "FOR PROCESSING"}, "FOR PROCESSING"),
        ({"SOPClassUID": uid.DigitalXRayImageStorageForProcessing}, "FOR PROCESSING"),
        ({"Modality": "CT", "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "localizer"),
        ({"Modality": "CT", "ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}, "axial"),
    ],
)
def test_unsupported_tags_are_rejected(xray_image, tags, cause):
    with pytest.raises(NotApplicableError, match=cause):
        decode(encode_dicom(xray_image, **tags))
