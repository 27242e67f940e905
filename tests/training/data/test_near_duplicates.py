import cv2
import numpy as np
import pytest

from lungserve.imaging.preprocessing import normalize_and_downscale
from lungserve_training.data.dataset import Example, load_examples
from lungserve_training.data.frames import load_frames
from lungserve_training.data.near_duplicates import compute_descriptor, find_near_duplicates
from lungserve_training.errors import TrainingError
from lungserve_training.fitting.plan import Plan, compute_checksum, prevent_leakage
from lungserve_training.recipes import load_recipe
from support.images import decode_single_frame, encode_image, make_striped_image

TRANSFORMS = {
    "identical": lambda image: image,
    "recompressed": lambda image: decode_single_frame(encode_image(image, "JPEG", quality=40)),
    "resized": lambda image: cv2.resize(image, (224, 224), interpolation=cv2.INTER_AREA),
    "cropped": lambda image: image[30:-10, 5:-35],
    "gamma": lambda image: (255 * (image / 255) ** 0.6).astype(np.uint8),
    "captioned": lambda image: cv2.putText(image.copy(), "day 1", (200, 560), 0, 2, 0, 4),
}


def make_plan(*rows):
    examples = [
        Example(str(row), "covid", patient, split=split)
        for row, (patient, split) in enumerate(rows)
    ]
    return Plan(recipe=load_recipe("xray"), examples=examples)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_near_duplicate_is_rejected_only_across_splits(xray_image, transform):
    frames = [
        normalize_and_downscale(xray_image),
        normalize_and_downscale(TRANSFORMS[transform](xray_image)),
    ]
    with pytest.raises(TrainingError, match=r"(?s)--drop-copies.*0 \(train\) and 1 \(test\)"):
        prevent_leakage(make_plan(("ann", "train"), ("bob", "test")), frames, drop_copies=False)
    plan = make_plan(("ann", "train"), ("bob", "train"))
    assert prevent_leakage(plan, frames, drop_copies=False)[0] == plan


def test_checksum_depends_on_pixels(xray_image):
    assert compute_checksum([xray_image[1:]]) != compute_checksum([xray_image[2:]])


def test_periodic_patterns_match_only_if_identical():
    rng = np.random.default_rng(0)
    frames = [make_striped_image(label, rng) for label in ("normal", "covid") * 15]
    descriptors = [compute_descriptor(frame) for frame in [*frames, frames[0]]]
    assert find_near_duplicates(descriptors, [str(row % 4) for row in range(31)]) == [(0, 30)]


def test_drop_copies_removes_whole_patients_but_not_from_test(xray_image):
    rng = np.random.default_rng(0)
    rows = [("ann", "train"), ("bob", "val"), ("cy", "test"), ("ann", "train")]
    plan = make_plan(*rows, ("di", "train"), ("ed", "val"))
    frames = [
        xray_image[20:],
        xray_image[:, 20:],
        xray_image,
        *(make_striped_image("covid", rng) for _ in range(3)),
    ]
    plan, kept = prevent_leakage(plan, frames, drop_copies=True)
    assert [example.patient for example in plan.examples] == ["cy", "di", "ed"]
    assert prevent_leakage(plan, kept, drop_copies=False)[0] == plan
    with pytest.raises(TrainingError, match="train split has no image of covid"):
        prevent_leakage(make_plan(*rows), frames[:4], drop_copies=True)


def test_real_radiographs_have_only_the_known_duplicate(shared):
    examples = [
        example
        for example in load_examples(shared / "data" / "manifest.csv", "xray")
        if example.source == "cohen"
    ]
    descriptors = [compute_descriptor(frame) for frame in load_frames(examples)]
    pairs = find_near_duplicates(descriptors, [example.split for example in examples])
    assert [[examples[row].patient for row in pair] for pair in pairs] == [
        ["cohen:192", "cohen:196"]
    ]
