"""What `Client` does alike on the Triton engine and on the embedded engine."""

import asyncio
import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cv2
import numpy as np
import onnxruntime
import pytest

from lungserve import AsyncClient, Client, DeadlineError, NotApplicableError, UnavailableError
from lungserve.imaging.preprocessing import build_input_tensor
from lungserve.repository.known_answers import generate_image
from lungserve.repository.model_repository import ModelRepository
from lungserve_deploy.local.server import LocalTriton
from support.images import decode_single_frame, encode_dicom, encode_image
from support.predictions import get_scores, make_crops
from support.repositories import RELEASE_0_3_REPOSITORY

SHIPPED = ModelRepository()


@pytest.fixture(scope="module", params=["triton", "embedded"])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def client(engine, triton):
    with Client(triton.url) if engine == "triton" else Client.embedded() as client:
        yield client


@contextmanager
def open_client(engine, repository):
    if engine == "embedded":
        with Client.embedded(repository) as client:
            yield client
    else:
        with LocalTriton(repository) as triton, Client(triton.url) as client:
            yield client


def run_graph(name, images):
    version = SHIPPED.list_versions(name)[-1]
    config = SHIPPED.read_card(name, version).preprocessing
    batch = np.stack([build_input_tensor(decode_single_frame(image), config) for image in images])
    session = onnxruntime.InferenceSession(SHIPPED.read_graph(name, version))
    return session.run(["probabilities", "novelty", "heatmap"], {"image": batch})


def assert_contains(actual, expected):
    """Assert that `actual` has every value of `expected`. It may have more keys, at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def test_outputs_equal_those_of_the_graph(client, xray_image):
    probabilities, novelty, heatmap = run_graph("xray", [xray_image])
    prediction = client.predict(xray_image, heatmap=True)
    assert get_scores(prediction) == pytest.approx(probabilities[0], abs=1e-5)
    assert prediction.novelty == pytest.approx(novelty[0, 0], abs=1e-4)
    np.testing.assert_allclose(prediction.frame_scores[0].heatmap, heatmap[0], atol=1e-3)
    assert client.predict(xray_image).frame_scores[0].heatmap is None


def test_engines_agree_on_real_images(triton, shared):
    sources = [
        path
        for modality in ("xray", "ct", "ultrasound")
        for path in sorted((shared / "samples" / modality).glob("*.*"))[:4]
    ]
    with Client(triton.url) as remote, Client.embedded() as embedded:
        assert remote.cards() == embedded.cards()
        pairs = list(zip(remote.predict_many(sources), embedded.predict_many(sources), strict=True))
    assert {actual.modality for _, actual in pairs if actual.label} == {"xray", "ct", "ultrasound"}
    for expected, actual in pairs:
        assert (actual.label, str(actual.error)) == (expected.label, str(expected.error))
        if expected.label:
            assert get_scores(actual) == pytest.approx(get_scores(expected), abs=1e-4)


def test_concurrent_callers_get_their_own_results(client, xray_image):
    images = make_crops(xray_image, 24)
    expected, _, _ = run_graph("xray", images)
    assert len(np.unique(expected.round(3), axis=0)) > 20
    with ThreadPoolExecutor(len(images)) as executor:
        actual = [get_scores(prediction) for prediction in executor.map(client.predict, images)]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_encoding_does_not_change_the_result(client, xray_image):
    expected = get_scores(client.predict(xray_image))
    for source in (
        encode_image(xray_image, "PNG"),
        encode_dicom(255 - xray_image, "MONOCHROME1"),
        np.pad(xray_image, 90, constant_values=255),
    ):
        assert get_scores(client.predict(source)) == pytest.approx(expected, abs=0.005)


def test_prediction_serializes_to_json(client, radiograph_path):
    record = json.loads(json.dumps(client.predict(radiograph_path).to_dict()))
    expected = {"path": radiograph_path, "modality": "xray", "frames": 1, "error": None}
    assert record.items() >= expected.items()
    assert record["model"] == {"name": "xray", "version": str(SHIPPED.list_versions("xray")[-1])}
    assert list(record["probabilities"]) == ["normal", "pneumonia", "covid"]


def test_thresholds_decide_the_label_and_its_warnings(client, xray_image):
    thresholds_by_label = {
        "normal": {"ill": 1},
        "inconclusive": {"ill": (0, 1)},
        "abnormal": {"ill": 0, "covid": (0, 1)},
        "covid": {"ill": 0, "covid": 0},
    }
    for label, thresholds in thresholds_by_label.items():
        prediction = client.predict(xray_image, thresholds=thresholds)
        assert prediction.label == label
        assert any("hospitals" in text for text in prediction.warnings) == (label == "covid")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"modality": "mri"}, ValueError, "modality must be"),
        ({"operating_point": "bold"}, ValueError, "cautious, screening"),
        ({"thresholds": {"il": 0.5}}, ValueError, "covid, ill"),
        ({"timeout_s": float("inf")}, ValueError, "finite"),
        ({"timeout": 3}, TypeError, "timeout"),
        ({"timeout_s": 1e-9}, DeadlineError, "in time"),
    ],
)
def test_invalid_options_raise(client, xray_image, options, error, message):
    with pytest.raises(error, match=message):
        client.predict(xray_image, **options)


@pytest.mark.parametrize(("model", "version"), [("Xray", 1), ("xray", "latest"), ("xray", -1)])
def test_pinned_rejects_invalid_model_or_version(client, model, version):
    with pytest.raises(ValueError, match="must be"):
        client.pinned(model, version)


def test_unknown_version_is_unavailable(client, xray_image):
    with pytest.raises(UnavailableError, match="99"):
        client.pinned("xray", 99).predict(xray_image)


@pytest.mark.parametrize("modality", ["auto", "xray", "ct", "ultrasound"])
def test_synthetic_and_transformed_images_are_rejected(client, xray_image, modality):
    text_page = np.full((600, 500), 255, np.uint8)
    for y in range(40, 580, 24):
        cv2.putText(text_page, "No acute findings were seen", (20, y), 0, 0.9, 0, 2)
    noise = np.random.default_rng(0).integers(0, 256, (400, 400), np.uint8)
    for image in (text_page, noise, 255 - xray_image, np.rot90(xray_image), xray_image[::-1]):
        with pytest.raises(NotApplicableError, match=r"^The input does not look like"):
            client.predict(image, modality=modality)


def test_out_of_distribution_frames_are_dropped_and_counted(client, xray_image):
    prediction = client.predict(np.stack([xray_image, 255 - xray_image, xray_image]))
    assert [score.number for score in prediction.frame_scores] == [0, 2]
    assert "1 of 3 frames" in prediction.warnings[-1]


def test_predict_many_keeps_order_and_continues_after_a_failure(client, xray_image):
    images = make_crops(xray_image, 20)
    results = list(client.predict_many([*images[:7], b"junk", *images[7:]]))
    assert results.pop(7).error.kind == "unreadable"
    expected, _, _ = run_graph("xray", images)
    np.testing.assert_allclose([get_scores(result) for result in results], expected, atol=1e-5)


def test_failure_holds_no_reference_to_its_image(client, xray_image):
    images = [255 - xray_image]
    reference = weakref.ref(images[0])
    (failure,) = client.predict_many(images)
    images.clear()
    assert failure.error.kind == "not_applicable"
    assert reference() is None


def test_repository_of_release_0_3_gives_the_results_of_that_release(engine):
    expected = {
        1: ("inconclusive", [0.36162, 0.38399, 0.25439]),
        2: ("abnormal", [0.22564, 0.03527, 0.73909]),
    }
    image = generate_image(3, 128)[..., 0]
    with open_client(engine, RELEASE_0_3_REPOSITORY) as client:
        assert client.predict(image, modality="xray").model.version == "2"
        for version, (label, scores) in expected.items():
            prediction = client.pinned("xray", version).predict(image, modality="xray")
            assert prediction.label == label
            assert get_scores(prediction) == pytest.approx(scores, abs=1e-4)
            stored = (RELEASE_0_3_REPOSITORY / "xray" / str(version) / "card.json").read_text()
            assert_contains(prediction.card.model_dump(mode="json"), json.loads(stored))
        with pytest.raises(UnavailableError, match="Without a router, name the modality"):
            client.predict(image)


def test_embedded_engine_rejects_an_empty_or_damaged_repository(tmp_path, xray_image):
    with pytest.raises(UnavailableError, match="holds no model"):
        Client.embedded(tmp_path)
    shutil.copytree(RELEASE_0_3_REPOSITORY, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "xray" / "2" / "model.onnx").open("ab") as graph:
        graph.write(b"\0")
    with Client.embedded(tmp_path) as client, pytest.raises(UnavailableError, match="checksum"):
        client.predict(xray_image, modality="xray")


def test_async_client_mirrors_the_client(engine, triton, client, xray_image):
    images = make_crops(xray_image, 4)
    expected = [get_scores(client.predict(image)) for image in images]

    async def generate_images():
        for image in images:
            await asyncio.sleep(0)
            yield image

    async def check():
        async with AsyncClient(triton.url) if engine == "triton" else AsyncClient.embedded() as aio:
            await aio.wait_until_ready()
            assert await aio.card("ct") == client.card("ct")
            with pytest.raises(NotApplicableError):
                await aio.predict(255 - xray_image)
            with pytest.raises(UnavailableError):
                await aio.pinned("xray", 99).predict(xray_image)
            assert await aio.raw_probabilities("xray", [xray_image]) == pytest.approx(
                client.raw_probabilities("xray", [xray_image]), abs=1e-5
            )
            for results in (
                await asyncio.gather(*map(aio.predict, images)),
                [result async for result in aio.predict_many(images)],
                [result async for result in aio.predict_many(generate_images())],
            ):
                np.testing.assert_allclose(list(map(get_scores, results)), expected, atol=1e-5)

    asyncio.run(check())
