import csv
import io
import re
import zipfile
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import grpc
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from lungserve_gateway.outputs.display_names import format_label
from support.commands import parse_json_lines, run_lungserve, wait_until
from support.hospital import make_ct_series
from support.http_server import make_upload_variants, start_http_server
from support.images import encode_dataset, encode_image
from support.proxy import start_proxy

NO_BACKGROUND_TRAFFIC = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
LOGIN = {"username": "ops", "password": "a password"}


@pytest.fixture(scope="module")
def png(xray_image):
    return encode_image(xray_image, "PNG")


@pytest.fixture(scope="module")
def demo(triton, png, tmp_path_factory):
    fault = SimpleNamespace(inject=None)
    temporary_directory, examples = map(
        tmp_path_factory.mktemp, ("temporary_directory", "examples")
    )
    (examples / "<i>ours.png").write_bytes(png)
    env = {"TMPDIR": str(temporary_directory), "LUNGSERVE_LOGIN": ":".join(LOGIN.values())}
    options = ["--examples", examples, "--max-upload-mb", 2]
    with (
        start_proxy(
            triton.url, before_infer=lambda context: fault.inject and fault.inject(context)
        ) as proxy,
        start_http_server("demo", "--url", proxy.url, *options, env=env) as http,
    ):
        http.auth = tuple(LOGIN.values())
        http.fault, http.inferences = fault, proxy.requests
        yield http
        assert not [path for path in temporary_directory.rglob("*") if path.is_file()]
        http.process.terminate()
        stdout, stderr = http.process.communicate()
        # The banner's line break may be a separate write, which `start_http_server` did not read.
        assert (stdout.removeprefix("\n"), stderr) == ("", "")


@pytest.fixture(scope="module")
def open_tab(demo, chromium):
    """Opens a tab. No tab may send a request to another host, or store a result."""
    expect.set_options(timeout=30_000)
    hosts, errors = set(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=NO_BACKGROUND_TRAFFIC)
        context = browser.new_context(http_credentials=LOGIN)
        context.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        context.on("weberror", lambda fault: errors.append(fault.error))
        context.on(
            "console", lambda message: "Content Security" in message.text and errors.append(message)
        )

        def open_path(path="/"):
            tab = context.new_page()
            tab.goto(demo.address + path)
            return tab

        yield open_path
        assert "Looks" not in str(context.storage_state())
    assert (hosts - {None}, errors) == ({"127.0.0.1"}, [])


@pytest.fixture(scope="module")
def first_tab(open_tab):
    return open_tab()


@pytest.fixture
def page(first_tab):
    yield first_tab
    if (clear := first_tab.get_by_role("button", name="Clear")).is_visible():
        clear.click()
    expect(first_tab.locator(".welcome")).to_be_visible()
    first_tab.get_by_label("Detect").check()
    first_tab.get_by_label("Leave undecided").check()


def upload_files(page, files):
    parts = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
    page.set_input_files("input[type=file]", parts)


def read_probabilities(page, name):
    """Wait until the banner shows the file `name`, and return its probabilities."""
    expect(page.locator(".result bdi")).to_have_text(name)
    expect(page.locator("#outputs")).to_have_css("opacity", "1")
    return {
        item.get_attribute("data-class"): float(item.locator("data").get_attribute("value"))
        for item in page.locator(".probabilities li").all()
    }


def download_rows(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    return list(csv.DictReader(Path(download.value.path()).read_text("utf-8-sig").splitlines()))


def locate_heatmap(page):
    return page.get_by_alt_text("heat map")


def test_examples_by_keyboard(demo, page, client, radiograph_path):
    expect(page.get_by_text("For research only")).to_be_visible()
    counts = re.findall("lungserve_score_count.*", demo.get("/metrics").text)
    page.locator("input[type=file]").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expected = client.predict(radiograph_path, heatmap=True)
    assert read_probabilities(page, "RG1_J2KI.dcm") == pytest.approx(
        expected.probabilities, abs=1e-4
    )
    expect(page.locator(".result h2")).to_have_text(format_label(expected.label))

    original = expected.frame_scores[0].original
    for view in page.locator(".views img").all():
        expect(view).to_have_js_property("naturalWidth", original.shape[1])
    first, _, overlay = (
        np.array(Image.open(io.BytesIO(demo.get(view.get_attribute("src")).content)))
        for view in page.locator(".views img").all()
    )
    assert np.array_equal(first, original)
    assert (overlay[..., 0] > overlay[..., 2]).any()

    page.get_by_text("Model card:").press("Enter")
    expect(page.get_by_text(expected.card.limits[0].text)).to_be_visible()
    page.get_by_role("button", name="<i>ours.png").click()
    assert read_probabilities(page, "<i>ours.png")
    assert re.findall("lungserve_score_count.*", demo.get("/metrics").text) == counts


def test_every_interface_agrees(demo, page, triton, client, xray_image, radiograph_path, tmp_path):
    files = make_upload_variants(xray_image, radiograph_path)
    paths = [tmp_path / name for name in files]
    for path in paths:
        path.write_bytes(files[path.name])
    lines = parse_json_lines(
        run_lungserve("predict", "--json", "--url", triton.url, *paths, expect=0)
    )
    for path, line in zip(paths, lines, strict=True):
        expected = pytest.approx(client.predict(path).probabilities, abs=1e-5)
        upload_files(page, {path.name: files[path.name]})
        assert read_probabilities(page, path.name) == expected
        response = demo.post("/v1/predict", files={"file": files[path.name]}).json()
        assert response["probabilities"] == expected
        assert line["probabilities"] == expected


def test_thresholds_change_the_label_without_inference(demo, page, client, png):
    upload_files(page, {"chest.png": png})
    read_probabilities(page, "chest.png")
    prediction, inferences = client.predict(png), len(demo.inferences)
    headline, panel = page.locator(".result h2"), page.locator(".stage-panel").first
    low, high = panel.get_by_role("slider").all()

    low.press("End")
    expect(headline).to_have_text("Looks normal")
    expect(high).to_have_value("100")
    expect(page.locator(".warning")).to_have_text(
        [*prediction.decide_again(thresholds={"ill": 1}).warnings]
    )
    low.press("Home")
    expect(page.locator(".undecided h2")).to_have_text("Too close to call")
    expect(page.get_by_text("not reached")).to_be_visible()
    for _ in range(12):
        low.press("ArrowRight")
    rates = [f"{rate:.0%}" for rate in prediction.card.curves["ill"].at(0.12)]
    expect(panel.get_by_role("row", name="Threshold at 12%").get_by_role("cell")).to_have_text(
        rates
    )

    page.get_by_label("Always decide").check()
    screening = prediction.decide_again("screening")
    expect(headline).to_have_text(format_label(screening.label))
    expect(high).to_have_value(str(round(100 * screening.bands["ill"].high)))
    assert len(demo.inferences) == inferences


def test_typed_threshold_applies_when_complete(page, png):
    upload_files(page, {"chest.png": png})
    read_probabilities(page, "chest.png")
    panel = page.locator(".stage-panel").first
    low, high = panel.get_by_role("spinbutton").all()
    for box, text, expected in ((low, "21", 21), (high, "85", 85), (high, "150", 100)):
        box.press("Control+a")
        box.press_sequentially(text, delay=200)
        box.press("Tab")
        expect(panel.get_by_role("row", name=f"Threshold at {expected}%")).to_be_visible()
    expect(low).to_have_value("21")
    low.press("Control+a")
    low.press("Delete")
    low.press("Enter")
    expect(low).to_have_value("21")


def test_dropped_directory_keeps_relative_paths(page, png, shared, tmp_path):
    slices = sorted(shared.glob("samples/dicom/ct_chest_slice*"))
    files = dict.fromkeys(["ada/IM1", "bob/IM1", "bob/._IM1", ".Trash/old.png"], png)
    files |= {f"cy/IM{number}": path.read_bytes() for number, path in enumerate(slices)}
    for name, data in files.items():
        (path := tmp_path / "ward" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    expect(page.locator(".welcome")).to_be_visible()
    browser = page.context.new_cdp_session(page)
    dragged = {"items": [], "files": [str(tmp_path / "ward")], "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": step, "x": 99, "y": 99, "data": dragged})

    names = ["ward/ada/IM1", "ward/bob/IM1", "ward/cy: CT series with IM"]
    expect(page.locator(".results td button")).to_contain_text(names)
    expect(page.get_by_text("Skipped")).to_contain_text("ward/bob/._IM1")
    rows = download_rows(page)
    assert [row["file"] for row in rows] == page.locator(".results td button").all_inner_texts()
    assert [bool(row["series"]) for row in rows] == [False, False, True]

    page.get_by_role("button", name="ward/cy").click()
    expect(page.locator(".result")).to_contain_text("2 slices")
    expect(page.locator(".result h2")).to_contain_text("Incomplete series")
    expect(page.locator(".warning").first).to_contain_text("only 2 of its slices")
    assert [row["is_partial"] for row in rows] == ["false", "false", "true"]
    page.locator(".stage-panel").first.get_by_role("slider").first.press("End")
    expect(page.get_by_role("row", name="Threshold at 100%")).to_be_visible()
    expect(page.locator(".result.undecided h2")).to_have_text("Incomplete series: no decision")


def test_zip_of_a_study_is_one_series(page, shared):
    buffer, slices = io.BytesIO(), make_ct_series(shared)
    for dataset in slices:
        # Halved in size, to stay under the upload limit.
        dataset.PixelData = dataset.pixel_array[::2, ::2].tobytes()
        dataset.Rows, dataset.Columns = dataset.Rows // 2, dataset.Columns // 2
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("README.txt", "Start the viewer.")
        for index, dataset in enumerate(slices):
            archive.writestr(f"DICOM/IM{index}", encode_dataset(dataset))
    upload_files(page, {"study.zip": buffer.getvalue()})
    read_probabilities(page, "study.zip/DICOM: CT series with IM0")
    expect(page.locator(".result")).to_contain_text(f"{len(slices)} slices")
    expect(page.get_by_text("Skipped")).to_contain_text("study.zip/README.txt")
    page.locator(".stage-panel").first.get_by_role("slider").first.press("End")
    expect(page.locator(".result.negative h2")).to_have_text(format_label("non-covid"))


def test_rejections_and_outages_have_distinct_banners(demo, page, png):
    upload_files(page, {"notes.txt": b"hello"})
    expect(page.locator(".result.rejection")).to_contain_text("notes.txt is not in a known format")
    upload_files(page, {"huge.png": bytes(2_000_001)})
    expect(page.get_by_role("alert")).to_contain_text("over 2 MB")
    assert demo.post("/page/uploads", files={"file": bytes(2_000_001)}).status_code == 413

    demo.fault.inject = lambda context: context.abort(grpc.StatusCode.INTERNAL, "made to fail")
    upload_files(page, {"chest.png": png})
    expect(page.locator(".result.outage")).to_contain_text("the server is down")
    demo.fault.inject = None
    page.get_by_role("button", name="Try again").click()
    read_probabilities(page, "chest.png")

    page.get_by_label("CT", exact=True).check()
    expect(page.locator(".result.rejection")).to_contain_text("Not analysed")
    expect(locate_heatmap(page)).to_have_count(0)
    expect(page.get_by_role("slider")).to_have_count(0)


def test_failed_upload_hides_the_previous_result(page, png):
    upload_files(page, {"first.png": png})
    read_probabilities(page, "first.png")
    page.context.set_offline(True)
    upload_files(page, {"second.png": png})
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator(".result")).to_be_hidden()
    page.context.set_offline(False)
    upload_files(page, {"second.png": png})
    read_probabilities(page, "second.png")


def test_clip_and_series_have_a_frame_slider(page, client, shared):
    clip = shared / "samples/ultrasound/covid_2.mov"
    upload_files(page, {clip.name: clip.read_bytes()})
    read_probabilities(page, clip.name)
    expect(page.get_by_role("img", name="Score by frame")).to_be_visible()
    frames = client.predict(clip).frames
    for key, position in (("Home", 0), ("End", frames - 1)):
        page.locator("#frame").get_by_role("slider").press(key)
        expect(page.locator(".plot")).to_contain_text(f"Frame {position + 1} of {frames}")
        expect(locate_heatmap(page)).to_have_attribute("src", re.compile(f"/{position}/overlay"))

    page.set_input_files("input[type=file]", sorted(shared.glob("samples/dicom/ct_chest_slice*")))
    expect(page.locator(".result")).to_contain_text("2 slices")
    expect(page.locator("#frame").get_by_role("slider")).to_have_attribute("max", "2")


def test_file_names_are_escaped_in_table_and_csv(page, xray_image, png):
    names = ['=HYPERLINK("x").png', "<img src=x onerror=alert(1)>.png", "${1+1} {{a}} 5%41 é.png"]
    blank = {"<b>blank.png": encode_image(xray_image * 0, "PNG"), "<u>notes.txt": b"hello"}
    upload_files(page, dict.fromkeys(names, png) | blank)
    expect(page.locator(".results td button")).to_have_text([*names, "<b>blank.png"])
    expect(page.get_by_text("Skipped")).to_contain_text("<u>notes.txt")
    page.get_by_role("button", name=names[1]).press("Enter")
    probabilities = read_probabilities(page, names[1])
    expect(page.get_by_role("button", name=names[1])).to_be_focused()

    page.locator(".stage-panel").first.get_by_role("slider").first.press("End")
    expect(page.locator(".summary")).to_contain_text("Looks normal: 3")
    rows = download_rows(page)
    assert [row["file"] for row in rows] == [f"'{names[0]}", *names[1:], "<b>blank.png"]
    assert [row["label"] or row["error"] for row in rows] == [*["normal"] * 3, "not_applicable"]
    assert float(rows[1]["p_covid"]) == probabilities["covid"]

    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.set_viewport_size({"width": 1280, "height": 720})


def test_sessions_are_isolated_and_deleted(demo, page, open_tab, png):
    other = open_tab()
    for tab in (page, other):
        upload_files(tab, {"same.png": png})
    assert read_probabilities(page, "same.png") == pytest.approx(
        read_probabilities(other, "same.png"), abs=1e-5
    )
    own_url, other_url = (locate_heatmap(tab).get_attribute("src") for tab in (page, other))
    assert own_url != other_url
    assert demo.get(other_url).headers["Cache-Control"] == "no-store"

    other.goto("about:blank")
    wait_until(lambda: demo.get(other_url).status_code == 404)
    assert demo.get(own_url).status_code == 200
    page.get_by_role("button", name="Clear").click()
    wait_until(lambda: demo.get(own_url).status_code == 404)


def test_unused_gradio_routes_are_blocked(demo, png):
    assert demo.post("/gradio_api/upload", files={"files": png}).status_code == 404
    assert demo.post("/gradio_api/run/predict", json={"data": ["x" * 10**5]}).status_code == 413
    for path in ("gradio_api/file=README.md", "gradio_api/deep_link", "monitoring"):
        assert demo.get(path).json()["error"]["kind"] == "not_found"
    for path in ("/", "/config", "/page/cards"):
        assert demo.get(path).status_code == 200
        assert demo.get(path, auth=None).status_code == 401


def test_api_docs_work_offline(open_tab, png):
    docs = open_tab("/docs")
    docs.get_by_text("/v1/predict").first.click()
    upload_files(docs, {"chest.png": png})
    docs.get_by_role("button", name="Execute").click()
    expect(docs.locator(".live-responses-table")).to_contain_text('"modality": "xray"')
