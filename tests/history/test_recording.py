"""The history through the API and, in Chromium, on the page."""

import io
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from lungserve_gateway.history import recorder
from lungserve_gateway.history.case_builder import build_case
from lungserve_gateway.history.store import open_history
from lungserve_gateway.service import PredictionService
from support.commands import COMMAND, run_lungserve
from support.hospital import CAPTURE, NAME, PATIENT, make_ct_series, make_radiograph
from support.http_server import encode_zip, post_file, start_http_server
from support.images import decode_single_frame, encode_dataset, encode_image

LOGIN = ("ops", "a password")
MARKUP = '"><img src=x onerror=alert(1)>'


@pytest.fixture(scope="module")
def demo(triton, tmp_path_factory):
    database = tmp_path_factory.mktemp("history") / "history.db"
    env = {"LUNGSERVE_LOGIN": ":".join(LOGIN), "LUNGSERVE_HISTORY_DAYS": "30"}
    with start_http_server("demo", "--url", triton.url, "--history", database, env=env) as http:
        http.auth, http.database = LOGIN, database
        yield http
        http.process.terminate()
        assert PATIENT not in http.process.communicate()[1]


def upload_files(http, *files):
    parts = [("file", (f"{number}.dcm", data)) for number, data in enumerate(files)]
    return http.post("/v1/predict", files=parts).json()


def test_nothing_is_stored_unless_history_is_enabled(xray_image, tmp_path):
    png, env = encode_image(xray_image, "PNG"), {"XDG_STATE_HOME": str(tmp_path)}
    with start_http_server("gateway", "--embedded", env=env) as api:
        assert "case" not in post_file(api, png).raise_for_status().json()
        assert api.get("/v1/cases").status_code == 404
    assert not any(tmp_path.iterdir())
    with start_http_server("gateway", "--history", "--embedded", env=env) as api:
        case_id = post_file(api, png).json()["case"]
        assert api.get(f"/v1/cases/{case_id}").status_code == 200
        api.cookies.clear()
        assert api.get(f"/v1/cases/{case_id}").status_code == 401
    assert (tmp_path / "lungserve/history.db").exists()
    token = run_lungserve("history", "token", expect=0, env=env).stdout.strip()
    assert api.sign_in_url == f"{api.address}/?token={token}"


def test_sqlite_stores_every_case_of_48_concurrent_callers(xray_image, tmp_path):
    files = [
        encode_dataset(make_radiograph(xray_image, PatientID=str(index))) for index in range(96)
    ]
    arguments = ["--embedded", "--workers", 2, "--history", tmp_path / "history.db"]
    with start_http_server("gateway", *arguments) as api, ThreadPoolExecutor(48) as pool:
        case_ids = set(pool.map(lambda data: upload_files(api, data)["case"], files))
        stored = api.get("/v1/cases?limit=500").json()["cases"]
    assert len(stored) == len(files)
    assert {case["id"] for case in stored} == case_ids


def test_openapi_patch_example_keeps_patient_id(demo, xray_image):
    body = upload_files(demo, encode_dataset(make_radiograph(xray_image)))
    path = f"/v1/cases/{body['case']}"
    schema = demo.get("/openapi.json").json()["components"]["schemas"]["CaseUpdate"]
    assert not any("default" in field for field in schema["properties"].values())
    case = demo.patch(path, json=schema["examples"][0]).json()
    assert (case["diagnosis"], case["patient"]) == ("covid", PATIENT)
    demo.delete(path).raise_for_status()


def test_case_lifecycle_through_api(demo, xray_image, shared, client):
    data = encode_dataset(make_radiograph(xray_image, AccessionNumber="ACC-1"))
    body = upload_files(demo, data)
    assert "heatmap" not in body
    assert recorder.NOT_STORED_WARNING not in body["warnings"]
    assert upload_files(demo, data)["case"] == body["case"]
    path = f"/v1/cases/{body['case']}"
    case = demo.get(path).json()
    assert (case["patient"], case["name"], case["channel"]) == (PATIENT, "0.dcm", "api")
    assert (case["label"], case["probabilities"]) == (body["label"], body["probabilities"])
    assert case["model_version"] == body["model"]["version"]
    assert NAME.encode() not in demo.database.read_bytes()

    stored = demo.get(f"{path}/image").content
    image = Image.open(io.BytesIO(stored))
    assert not image.info
    assert np.array_equal(image, decode_single_frame(data))
    # The exported image must reproduce the prediction.
    assert client.predict(stored).probabilities == pytest.approx(body["probabilities"], abs=0.03)
    assert Image.open(io.BytesIO(demo.get(f"{path}/image?heatmap=true").content)).mode == "RGB"

    volume = upload_files(demo, *map(encode_dataset, make_ct_series(shared, 3)))
    assert [c["frames"] for c in demo.get("/v1/cases?modality=ct").json()["cases"]] == [3]
    assert demo.patch(path, json={"diagnosis": "flu"}).status_code == 400
    assert demo.patch(path, json={"patient": "x" * 10**5}).status_code == 413
    assert demo.patch(path, json={"diagnosis": "normal"}).json()["diagnosis"] == "normal"
    matches = demo.post("/v1/cases/search", json={"patient": "ACC-1", "confirmed": True}).json()
    assert [match["id"] for match in matches["cases"]] == [body["case"]]
    assert demo.get("/v1/cases?patient=ACC-1").status_code == 400

    for method, url in [("GET", "/v1/cases"), ("GET", f"{path}/image"), ("DELETE", path)]:
        assert demo.request(method, url, auth=None).status_code == 401
    assert demo.get("/page/cases", auth=None).status_code == 401
    for result in (body, volume):
        assert demo.delete(f"/v1/cases/{result['case']}").status_code == 204
    assert demo.get(f"{path}/image").json()["error"]["kind"] == "not_found"


@pytest.mark.parametrize("name", ["study.zip", "download"])
def test_case_from_zip_has_identifiers_of_its_dicom_files(demo, xray_image, shared, name):
    for datasets in ([make_radiograph(xray_image)], make_ct_series(shared, 3)):
        files = {f"DICOM/IM{index}": encode_dataset(item) for index, item in enumerate(datasets)}
        path = f"/v1/cases/{post_file(demo, encode_zip(files), name).json()['case']}"
        case = demo.get(path).json()
        assert (case["patient"], case["study_uid"]) == (PATIENT, datasets[0].StudyInstanceUID)
        assert (case["frames"], case["lettered"]) == (len(datasets), False)
        demo.delete(path).raise_for_status()


def test_database_failure_returns_prediction_with_warning(demo, xray_image):
    with closing(sqlite3.connect(demo.database, isolation_level=None)) as database:
        database.execute("ALTER TABLE cases RENAME TO renamed")
        body = upload_files(demo, encode_dataset(make_radiograph(xray_image)))
        assert demo.get("/v1/cases").status_code == demo.get("/page/cases").status_code == 503
        database.execute("ALTER TABLE renamed RENAME TO cases")
    assert body["label"]
    assert body["case"] is None
    assert recorder.NOT_STORED_WARNING in body["warnings"]
    assert 'lungserve_history_writes_total{outcome="failed"} 1.0' in demo.get("/metrics").text


def test_case_lifecycle_in_browser(demo, xray_image, chromium):
    expect.set_options(timeout=30_000)
    demo.post("/page/examples/0").raise_for_status()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(
            http_credentials=dict(zip(("username", "password"), LOGIN, strict=True))
        )
        page.goto(demo.address)
        expect(page.locator("header")).to_contain_text("kept in the case history")
        file = {
            "name": f"{MARKUP}.png",
            "mimeType": "image/png",
            "buffer": encode_image(xray_image, "PNG"),
        }
        page.set_input_files("input[type=file]", file)
        link = page.get_by_role("link", name="Record the diagnosis")
        page.goto(f"{demo.address}/{link.get_attribute('href')}")
        expect(page.locator("dl")).to_contain_text(MARKUP)
        assert (
            page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 2
        )
        page.get_by_label("COVID-19").check()
        page.get_by_label("Patient ID").fill(MARKUP)
        page.get_by_role("button", name="Save").click()
        expect(page.get_by_role("status")).to_have_text("Saved.")
        expect(page.get_by_label("Patient ID")).to_have_value(MARKUP)

        page.get_by_role("link", name="All cases").click()
        expect(page.get_by_role("status")).to_have_text("1 case. Each is kept for 30 days.")
        page.get_by_label("Diagnosis").select_option("Not confirmed")
        page.get_by_role("button", name="Filter").click()
        expect(page.get_by_role("status")).to_contain_text("0 cases")
        page.get_by_label("Patient ID").fill(MARKUP)
        page.get_by_role("button", name="Find").click()
        expect(page.locator("tbody tr")).to_contain_text([MARKUP])
        assert page.url == f"{demo.address}/page/cases"
        page.locator("tbody a").click()
        page.get_by_text("Delete this case").click()
        page.get_by_role("button", name="Delete for good").click()
        expect(page.get_by_role("status")).to_contain_text("0 cases")


@pytest.mark.parametrize(
    ("attributes", "modality", "lettered"),
    [
        ({}, "xray", False),
        (None, "xray", True),
        ({"BurnedInAnnotation": "YES"}, "xray", True),
        ({"SOPClassUID": CAPTURE}, "xray", True),
        ({}, "ultrasound", True),
        ({"BurnedInAnnotation": "NO"}, "ultrasound", False),
    ],
)
def test_possible_burned_in_text_is_flagged(attributes, modality, lettered, client, xray_image):
    data = (
        encode_image(xray_image, "PNG")
        if attributes is None
        else encode_dataset(make_radiograph(xray_image, **attributes))
    )
    source = io.BytesIO(data)
    prediction = replace(client.predict(source, heatmap=True), modality=modality)
    assert build_case(source, prediction, "api").case.lettered is lettered


def test_case_builder_failure_returns_prediction_with_warning(
    client, xray_image, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(recorder, "build_case", lambda *_: int(PATIENT))
    with open_history(str(tmp_path / "history.db")) as history:
        result = PredictionService(client, ("api",), history).predict(
            encode_image(xray_image, "PNG"), {}, "api"
        )
    assert (result.error, result.case) == (None, None)
    assert result.decide_again("screening").warnings.count(recorder.NOT_STORED_WARNING) == 1
    assert "ValueError" in caplog.text
    assert PATIENT not in caplog.text


def test_case_routes_conform_to_openapi_schema(demo, tmp_path):
    run_lungserve(
        *("run", f"{demo.address}/openapi.json", "--auth", ":".join(LOGIN)),
        *("--include-path-regex", "^/v1/cases", "--phases", "fuzzing", "--max-examples", 10),
        *("--generation-deterministic", "--checks", "all"),
        command=COMMAND.with_name("schemathesis"),
        cwd=tmp_path,
        expect=0,
    )
