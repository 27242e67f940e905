"""The API as it is deployed: real Triton, two workers, and both credentials."""

import base64
import io
import json

import psutil
import pytest
from PIL import Image

from lungserve.model_card import BUCKETS
from lungserve_gateway.http.schemas import PredictionResponse
from support.commands import COMMAND, run_lungserve
from support.http_server import (
    encode_zip,
    parse_error,
    post_file,
    scrape_metrics,
    start_http_server,
    sum_samples,
)
from support.images import encode_ct_slice, encode_image, make_ct_phantom

TOKEN, LOGIN = "a-token-for-the-tests", ("ops", "pässword")


@pytest.fixture(scope="module")
def api(triton, tmp_path_factory):
    token_file = tmp_path_factory.mktemp("secrets") / "token"
    # As a Windows editor saves it.
    token_file.write_text(f"{TOKEN}\r\n", encoding="utf-8-sig")
    env = {"LUNGSERVE_API_TOKEN_FILE": str(token_file), "LUNGSERVE_LOGIN": ":".join(LOGIN)}
    with start_http_server("gateway", "--url", triton.url, "--workers", 2, env=env) as http:
        http.headers["Authorization"] = f"Bearer {TOKEN}"
        yield http


def test_form_fields_reach_the_client(api, client, png):
    options = {"modality": "xray", "operating_point": "screening"}
    body = post_file(api, png, **options, thresholds='{"ill": [0, 1]}').json()
    assert body["label"] == "inconclusive"
    body = post_file(api, png, **options).json()
    assert (body["path"], body["label"]) == ("chest.png", client.predict(png, **options).label)
    assert api.post("/v1/predict?modality=ct", files={"file": png}).status_code == 422


def test_response_schema_equals_client_json(api, client, png):
    client_keys = client.predict(png).to_dict().keys()
    assert PredictionResponse.model_fields.keys() == client_keys | {"heatmap", "case"}
    assert post_file(api, png).json().keys() == client_keys
    body = post_file(api, png, heatmap="true").json()
    parsed = PredictionResponse.model_validate(body)
    assert parsed.model_dump(mode="json", exclude_unset=True) == body


def test_heatmap_is_returned_on_request(api, xray_image, png):
    heatmap = post_file(api, png, heatmap="true").json()["heatmap"]
    overlay = Image.open(io.BytesIO(base64.b64decode(heatmap["overlay_png"])))
    height, width = xray_image.shape
    assert overlay.mode == "RGB"
    assert overlay.width / overlay.height == pytest.approx(width / height, abs=0.03)
    assert heatmap["box"] == [0, 0, *overlay.size]
    assert 0 < max(map(max, heatmap["values"])) <= 1


def test_slices_of_a_series_are_one_input(api, shared):
    paths = sorted((shared / "samples/dicom").glob("ct_chest_slice*"))
    files = [("file", (path.name, path.read_bytes())) for path in paths]
    body = api.post("/v1/predict", files=[*files, ("file", ("notes.txt", b"hello"))]).json()
    assert {frame["path"] for frame in body["frame_scores"]} == {path.name for path in paths}
    assert body["series"]
    assert (body["is_partial"], body["frames_left_out"]) == (True, 0)
    nested = [
        ("file", (f"{directory}/{path.name}", path.read_bytes()))
        for directory, path in zip(["/a", "a/b"], paths, strict=True)
    ]
    assert api.post("/v1/predict", files=nested).json()["path"] == "a"
    other_series = ("file", ("other", encode_ct_slice(make_ct_phantom())))
    response = api.post("/v1/predict", files=[*files, other_series])
    assert parse_error(response) == (400, "bad_request")


def test_zip_upload_must_contain_one_input(api, png):
    archive = encode_zip({"study/a.png": png, "README.txt": "hello"})
    body = post_file(api, archive, "disc.zip").json()
    assert body["path"] == "disc.zip/study/a.png"
    assert body["probabilities"] == pytest.approx(post_file(api, png).json()["probabilities"])
    two_images = encode_zip({"a.png": png, "b.png": png})
    assert parse_error(post_file(api, two_images, "disc.zip")) == (400, "bad_request")
    for invalid in (archive[:-30], encode_zip({"README.txt": "hello"})):
        assert parse_error(post_file(api, invalid, "disc.zip")) == (422, "unreadable")


def test_models_route_lists_versions_and_cards(api, client):
    models = api.get("/v1/models").json()["models"]
    assert [model["name"] for model in models] == ["xray", "ct", "ultrasound"]
    assert models[0]["card"] == json.loads(client.card("xray").model_dump_json())


def test_invalid_requests_get_their_status_and_the_error_body(api, xray_image, png):
    blank = encode_image(xray_image * 0, "PNG")
    assert parse_error(post_file(api, b"hello")) == (422, "unreadable")
    assert parse_error(post_file(api, b"")) == (422, "unreadable")
    assert parse_error(post_file(api, blank)) == (422, "not_applicable")
    assert parse_error(api.get("/v1/nothing")) == (404, "not_found")
    assert parse_error(api.get("/v1/predict")) == (405, "bad_request")
    truncated = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + png
    multipart = {"Content-Type": "multipart/form-data; boundary=cut"}
    for response in [
        post_file(api, png, modality="mri"),
        post_file(api, png, modalty="ct"),
        post_file(api, png, operating_point="bold"),
        post_file(api, png, thresholds="{"),
        post_file(api, png, thresholds='{"ill": NaN}'),
        post_file(api, png, thresholds='{"sick": 0.5}'),
        post_file(api, png, thresholds='{"ill": true}'),
        post_file(api, png, thresholds='{"ill": 30}'),
        post_file(api, png, modality=["ct", "xray"]),
        api.post("/v1/predict", content=png),
        api.post("/v1/predict", files={"image": png}),
        api.post("/v1/predict", content=truncated, headers=multipart),
    ]:
        assert parse_error(response) == (400, "bad_request")


@pytest.mark.parametrize(
    ("path", "expected_status"),
    [("/v1/models", 200), ("/v1/predict", 405), ("/metrics", 200), ("/docs", 200), ("/no", 404)],
)
def test_routes_require_a_credential(api, path, expected_status):
    for invalid in ("", "Bearer", f"Bearer {TOKEN}x", "Basic ?", "Basic b3BzOg==", TOKEN):
        response = api.get(path, headers={"Authorization": invalid})
        assert parse_error(response) == (401, "unauthorized")
        assert "Basic" in response.headers["WWW-Authenticate"]
    for valid in (LOGIN, ("anyone", TOKEN)):
        assert api.get(path, auth=valid).status_code == expected_status


@pytest.mark.parametrize("probe", ["live", "ready"])
def test_health_routes_require_no_credential(api, probe):
    assert api.get(f"/v1/health/{probe}", headers={"Authorization": ""}).json()["status"] == probe


def test_metrics_are_summed_over_workers(api, client, png):
    children = psutil.Process(api.process.pid).children()
    workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
    assert len(workers) == 2
    api.headers["Connection"] = "close"
    before = scrape_metrics(api)
    for worker in workers:
        # The other worker must then accept the requests.
        worker.suspend()
        try:
            body = post_file(api, png, name="Ada Lovelace.png").json()
            post_file(api, b"hello")
        finally:
            worker.resume()
    after = scrape_metrics(api)

    def get_increase(name, **labels):
        return sum_samples(after, name, **labels) - sum_samples(before, name, **labels)

    model = {"modality": "xray", "version": body["model"]["version"]}
    assert get_increase("predictions_total", label=body["label"], **model) == 2
    assert get_increase("refusals_total", kind="unreadable") == 2
    assert get_increase("http_request_seconds_count") == 4
    for step in ("read", "preprocess", "infer"):
        assert get_increase("step_seconds_sum", step=step) > 0
    assert get_increase("novelty_sum", **model) == pytest.approx(2 * body["novelty"], abs=1e-3)
    score = 1 - body["probabilities"]["normal"]
    for bucket, fraction in zip(BUCKETS, client.card("xray").distributions["ill"], strict=True):
        labels = model | {"stage": "ill", "le": str(bucket)}
        assert get_increase("score_bucket", **labels) == 2 * (score <= bucket)
        assert sum_samples(after, "card_score_share", **labels) == fraction
    assert "Lovelace" not in api.get("/metrics").text


def test_api_conforms_to_openapi_schema(api, tmp_path):
    run_lungserve(
        *("run", f"{api.address}/openapi.json", "--header", f"Authorization: Bearer {TOKEN}"),
        *("--max-examples", 25, "--generation-deterministic", "--checks", "all"),
        # Bytes that fit the schema are still not an image, so they are rejected.
        *("--exclude-checks", "positive_data_acceptance"),
        command=COMMAND.with_name("schemathesis"),
        cwd=tmp_path,
        expect=0,
    )
