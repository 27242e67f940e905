"""Duplicates, gaps and lung coverage of CT volumes, and the labels of incomplete ones."""

import io
import shutil

import cv2
import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from lungserve import NotApplicableError, Series
from lungserve.engines.base import InferenceResult, ModelMetadata, RequestContext
from lungserve.imaging.ct import apply_lung_window
from lungserve.imaging.decoding import decode
from lungserve.model_card import Card
from lungserve.pipeline import Pipeline, PredictionOptions
from support.images import (
    AXIAL,
    LPS_AFFINE,
    encode_ct_slice,
    encode_dicom,
    encode_image,
    make_ct_phantom,
    make_dicom_item,
    write_clip,
)

SPACING_MM = 5
BANDS = {"cautious": {"low": 0.2, "high": 0.8}, "screening": {"low": 0.5, "high": 0.5}}
CARDS = {
    "router": Card(name="router", classes=("xray", "ct"), preprocessing={"size": 32}),
    "ct": Card(
        name="ct",
        classes=("non-covid", "covid"),
        preprocessing={"size": 64},
        gate={"subject": "a chest CT", "max_novelty": 1},
        stages=[
            {
                "name": "covid",
                "positive": ["covid"],
                "negative": ["non-covid"],
                "undecided": "inconclusive",
                "bands": BANDS,
            }
        ],
    ),
}


class ConstantEngine:
    """Routes every input to CT, and gives every slice the same probabilities."""

    def __init__(self, covid_probability, novel_indices, cards):
        self.covid_probability, self.novel_indices = covid_probability, novel_indices
        self.cards = cards

    def get_model_metadata(self, name, version, context, *, refresh=False):
        return ModelMetadata(name, "1", self.cards[name])

    def infer(self, request, context):
        frame_count = len(request.images)
        second = 1 if request.model.name == "router" else self.covid_probability
        outputs = {
            "probabilities": np.tile([1 - second, second], (frame_count, 1)),
            "novelty": 2.0 * np.isin(range(frame_count), self.novel_indices),
        }
        return InferenceResult(request.model, outputs)


def predict(source, covid_probability=0.05, novel_indices=(), modality="auto", cards=CARDS):
    pipeline = Pipeline(ConstantEngine(covid_probability, novel_indices, cards))
    options = PredictionOptions(modality, "cautious", {}, heatmap=False)
    return pipeline.predict(source, options, lambda: RequestContext(deadline=float("inf")))


def make_slice(lung_scale, lung_hu=-850):
    hounsfield = make_ct_phantom(lungs=False)
    lungs = np.zeros(hounsfield.shape, np.uint8)
    for center in ((48, 62), (112, 66)) if lung_scale > 0 else ():
        cv2.ellipse(lungs, center, (int(22 * lung_scale), int(32 * lung_scale)), 0, 0, 360, 1, -1)
    return np.where(lungs, hounsfield + (lung_hu - 40), hounsfield)


def make_chest(slice_count=50):
    """From the feet up: a tenth without lung at each end, and lungs that taper between."""
    heights = np.linspace(-1.25, 1.25, slice_count)
    return np.stack([make_slice(np.sqrt(max(0, 1 - height**2))) for height in heights])


@pytest.fixture
def chest():
    return make_chest()


def write_series(directory, volume, indices, **attributes):
    for index in indices:
        tags = {"InstanceNumber": index + 1} | attributes
        (directory / f"{index:03}").write_bytes(
            encode_ct_slice(volume[index], SPACING_MM * index, **tags)
        )
    return directory


def encode_enhanced_ct(volume, indices):
    shared = make_dicom_item(
        PlaneOrientationSequence=[make_dicom_item(ImageOrientationPatient=AXIAL)],
        PixelValueTransformationSequence=[make_dicom_item(RescaleSlope=1, RescaleIntercept=-1024)],
    )
    positions = [make_dicom_item(ImagePositionPatient=[0, 0, SPACING_MM * i]) for i in indices]
    return encode_dicom(
        (volume[list(indices)] + 1024).astype(np.uint16),
        SOPClassUID=uid.EnhancedCTImageStorage,
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[
            make_dicom_item(PlanePositionSequence=[position]) for position in positions
        ],
    )


def encode_nifti(volume):
    return nibabel.Nifti1Image(volume.T, LPS_AFFINE).to_bytes()


def encode_pages(frames, format_name):
    others = [Image.fromarray(frame) for frame in frames[1:]]
    return encode_image(frames[0], format_name, save_all=True, append_images=others)


def assert_is_partial(prediction, cause):
    assert prediction.is_partial
    assert prediction.to_dict()["is_partial"] is True
    for decided in (
        prediction,
        prediction.decide_again("screening"),
        prediction.decide_again(thresholds={"covid": 0.99}),
    ):
        assert decided.label == "inconclusive"
        assert cause in decided.warnings[0]


def test_complete_volume_gets_negative_label_and_counts_every_slice(tmp_path, chest):
    series = write_series(tmp_path, chest, range(50))
    for source in (series, chest, encode_nifti(chest), encode_enhanced_ct(chest, range(50))):
        prediction = predict(source)
        assert (prediction.label, prediction.is_partial) == ("non-covid", False)
        assert (prediction.frames, prediction.frames_left_out) == (38, 12)
        assert prediction.warnings == ("12 of 50 slices were left out: 12 without lung.",)


@pytest.mark.parametrize("missing", [[25], range(15, 30), range(10, 40, 3), range(5, 45, 2)])
def test_gaps_make_series_partial(tmp_path, chest, missing):
    indices = sorted(set(range(50)) - set(missing))
    for source in (write_series(tmp_path, chest, indices), encode_enhanced_ct(chest, indices)):
        assert_is_partial(predict(source), f"about {len(missing)} of its slices missing")


def test_every_second_slice_is_partial_unless_acquired_so(tmp_path, chest):
    write_series(tmp_path, chest, range(0, 50, 2), SliceThickness=SPACING_MM)
    assert_is_partial(predict(tmp_path), "about 24 of its slices missing")
    write_series(tmp_path, chest, range(0, 50, 2), SliceThickness=2 * SPACING_MM)
    assert not predict(tmp_path).is_partial
    # High-resolution CT leaves space between thin slices, and numbers them consecutively.
    for index in range(0, 50, 2):
        write_series(tmp_path, chest, [index], SliceThickness=1, InstanceNumber=index // 2)
    assert not predict(tmp_path).is_partial


def test_change_of_slice_thickness_is_not_a_gap(tmp_path, chest):
    write_series(tmp_path, chest, range(25), SliceThickness=SPACING_MM)
    write_series(tmp_path, chest, range(26, 50, 2), SliceThickness=2 * SPACING_MM)
    assert not predict(tmp_path).is_partial
    (tmp_path / "030").unlink()
    assert_is_partial(predict(tmp_path), "about 1 of its slices missing")


def test_gaps_are_found_by_slice_location_without_positions(tmp_path, chest):
    for number, index in enumerate([*range(20), *range(30, 50)]):
        tags = {"InstanceNumber": number, "SliceLocation": SPACING_MM * index}
        write_series(tmp_path, chest, [index], ImagePositionPatient=None, **tags)
    assert_is_partial(predict(tmp_path), "about 10 of its slices missing")


def test_gaps_are_found_by_instance_number_without_positions(tmp_path, chest):
    write_series(tmp_path, chest, range(50), ImagePositionPatient=None)
    assert not predict(tmp_path).is_partial
    (tmp_path / "025").unlink()
    assert_is_partial(predict(tmp_path), "gaps")


@pytest.mark.parametrize("indices", [range(15, 50), range(35)])
def test_volume_that_ends_inside_lungs_is_partial(tmp_path, chest, indices):
    volume = chest[list(indices)]
    for source in (write_series(tmp_path, chest, indices), volume, encode_nifti(volume)):
        assert_is_partial(predict(source), "starts or ends inside the lungs")


def test_lungs_that_end_abruptly_are_partial(tmp_path, chest):
    without_upper_lobes = np.delete(chest, range(30, 46), axis=0)
    chest[5:20] = make_slice(0)
    airless_base = write_series(tmp_path, chest, range(50))
    for source in (without_upper_lobes, encode_nifti(without_upper_lobes), airless_base):
        assert_is_partial(predict(source), "end abruptly")


def test_two_lung_slices_of_a_hundred_are_partial():
    volume = np.stack([make_slice(1 if index in (50, 51) else 0) for index in range(100)])
    prediction = predict(encode_nifti(volume))
    assert (prediction.frames, prediction.frames_left_out) == (2, 98)
    assert_is_partial(prediction, "only 2 of its slices")


@pytest.mark.parametrize(("spacing_mm", "cause"), [(1, "only 38 mm"), (25, "25 mm apart")])
def test_implausible_extent_is_partial(chest, spacing_mm, cause):
    data = nibabel.Nifti1Image(chest.T, np.diag([-0.7, -0.7, spacing_mm, 1])).to_bytes()
    assert_is_partial(predict(data), cause)


def test_series_of_one_slice_is_partial(tmp_path, chest):
    write_series(tmp_path, chest, [25])
    assert_is_partial(predict(Series("1.2.3", (tmp_path / "025",))), "only 1 of its slices")
    assert predict(tmp_path / "025").label == "non-covid"


def test_blank_or_rejected_lung_slices_make_volume_partial(chest):
    assert not predict(chest, novel_indices=[0, 20]).is_partial
    prediction = predict(chest, novel_indices=range(15, 25))
    assert prediction.frames_left_out == 22
    assert_is_partial(prediction, "slices through the lungs were rejected")
    chest[25] = -1000
    assert_is_partial(predict(chest), "blank in 1 of its slices")
    assert predict(chest).frames_left_out == 13


def test_blank_middle_slice_does_not_hide_hounsfield_units(chest):
    expected = decode(chest).frames[10].pixels
    chest[25] = 0
    np.testing.assert_array_equal(decode(chest).frames[10].pixels, expected)


def test_tiff_slices_of_unequal_size_are_all_read(chest):
    pages = [apply_lung_window(pixels)[: 128 - index % 5] for index, pixels in enumerate(chest)]
    prediction = predict(encode_pages(pages, "TIFF"))
    assert (prediction.frames, prediction.frames_left_out) == (38, 12)


def test_partial_volume_keeps_positive_label(chest):
    prediction = predict(chest[15:], covid_probability=0.95)
    assert (prediction.label, prediction.is_partial) == ("covid", True)


def test_caller_can_mark_prediction_partial(chest):
    assert_is_partial(predict(chest).mark_partial("the transfer was aborted"), "was aborted")


def test_duplicate_instances_count_once(tmp_path, chest):
    expected = predict(write_series(tmp_path, chest, range(50))).to_dict()
    for index in range(20, 30):
        shutil.copy(tmp_path / f"{index:03}", tmp_path / f"{index:03} (copy)")
    assert predict(tmp_path).to_dict() == expected

    (tmp_path / "resent").write_bytes(encode_ct_slice(chest[25], 125, InstanceNumber=99))
    prediction = predict(tmp_path)
    assert prediction.to_dict()["frame_scores"] == expected["frame_scores"]
    assert (prediction.frames_left_out, prediction.is_partial) == (13, False)


def test_slices_with_one_instance_uid_are_distinct_by_position(tmp_path, chest):
    write_series(tmp_path, chest, range(50), SOPInstanceUID="1.2.3.4", InstanceNumber=1)
    assert predict(tmp_path).frames == 38


@pytest.mark.parametrize(("indices", "lung_hu"), [(range(20, 30), 30), (range(7, 17), -250)])
def test_consolidated_slices_are_classified(chest, indices, lung_hu):
    chest[list(indices)] = make_slice(1, lung_hu)
    prediction = predict(chest)
    assert set(indices) <= {score.number for score in prediction.frame_scores}
    assert not prediction.is_partial


def test_abdomen_between_bowel_gas_and_lungs_is_left_out(chest):
    volume = np.concatenate([[make_slice(0), make_slice(0.45), *[make_slice(0)] * 20], chest])
    assert not {score.number for score in predict(volume).frame_scores} & set(range(2, 27))


def test_stack_is_sampled_alike_in_every_container(tmp_path):
    hounsfield = make_chest(300)
    windowed = np.stack([apply_lung_window(pixels) for pixels in hounsfield])
    # GIF would merge identical frames.
    windowed[:, 64, 80] += np.arange(300, dtype=np.uint8) % 2
    expected = predict(hounsfield)
    assert expected.frames + expected.frames_left_out == 300
    assert expected.frames > 190

    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    for source in (
        windowed,
        encode_nifti(windowed),
        encode_pages(hounsfield.astype(np.float32), "TIFF"),
        Pipe(encode_pages(windowed, "TIFF")),
        encode_pages(windowed, "GIF"),
        encode_dicom(windowed),
        write_clip(tmp_path / "stack.mkv", windowed, "libx264"),
    ):
        prediction = predict(source)
        assert (prediction.form, prediction.frames + prediction.frames_left_out) == ("volume", 300)
        numbers = [score.number for score in prediction.frame_scores]
        assert set(numbers[10:-10]) <= {score.number for score in expected.frame_scores}
        assert abs(prediction.frames - expected.frames) <= 2
    assert len(decode(windowed).frames) == 32


@pytest.mark.parametrize(("model_size", "min_side"), [(224, 136), (64, 64)])
def test_image_that_is_too_small_is_rejected(model_size, min_side):
    preprocessing = CARDS["ct"].preprocessing.model_copy(update={"size": model_size})
    cards = CARDS | {"ct": CARDS["ct"].model_copy(update={"preprocessing": preprocessing})}

    def resize(side):
        body = make_slice(1)[20:108, 16:144]
        return cv2.resize(body, (side, side * 4 // 5), interpolation=cv2.INTER_NEAREST)

    assert predict(resize(min_side), cards=cards).label == "non-covid"
    thumbnail = resize(min_side - 5)
    for source in (thumbnail, np.pad(thumbnail, 100, constant_values=-1000), [thumbnail] * 3):
        with pytest.raises(NotApplicableError, match=f"too small.*at least {min_side}"):
            predict(np.asarray(source), cards=cards)
