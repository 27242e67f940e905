"""Pins the tensors that stored models were trained on.

If a test here fails, the change needs a new `Preprocessing.revision` beside the old one.
"""

import numpy as np
import pytest

from lungserve.imaging.preprocessing import build_input_tensor, compute_crop_box
from lungserve.model_card import Preprocessing
from support.images import decode_single_frame, make_ct_phantom


def assert_tensor_matches(frame, config, expected_hex):
    samples = build_input_tensor(frame, config)[20::60, 20::60].ravel()
    np.testing.assert_allclose(samples, list(bytes.fromhex(expected_hex)), atol=2)


def test_revision_1_xray_tensor(xray_image):
    frame = decode_single_frame(xray_image)
    assert_tensor_matches(frame, Preprocessing(size=224), "4b583137f11827aa946ac49bf4f5bcde")


@pytest.mark.parametrize(
    ("crop_to_body", "expected_box", "expected_hex"),
    [
        (False, (0, 0, 220, 199), "2b2e5f1c3694d8cc3523ce4d16202445"),
        (True, (60, 34, 141, 101), "1be1e20bfc7bddc6d35d4eea07f7e90b"),
    ],
)
def test_revision_1_ct_crop_excludes_air_and_table(crop_to_body, expected_box, expected_hex):
    # The phantom's 141 x 101 body starts at x = 10 + 50 and y = 14 + 20.
    hounsfield = np.pad(make_ct_phantom(), ((20, 60), (50, 10)), constant_values=-1000)
    hounsfield[-12:-9] = 100
    hounsfield += np.random.default_rng(0).integers(0, 60, hounsfield.shape, np.int16)
    frame = decode_single_frame(hounsfield)
    config = Preprocessing(size=224, crop_to_body=crop_to_body)
    assert compute_crop_box(frame, config) == expected_box
    assert_tensor_matches(frame, config, expected_hex)
