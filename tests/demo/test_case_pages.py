"""`lungserve demo --history` with its defaults: the embedded engine and a generated token."""

import csv
import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from support.http_server import post_file, start_http_server
from support.images import encode_image


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    database = tmp_path_factory.mktemp("history") / "history.db"
    with start_http_server("demo", "--history", database) as http:
        http.database = database
        yield http


@pytest.fixture(scope="module")
def browser(chromium):
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def page(demo, browser):
    tab = browser.new_context().new_page()
    tab.goto(demo.sign_in_url)
    return tab


def upload_images(page, *images):
    files = [
        {"name": f"{index}.png", "mimeType": "", "buffer": encode_image(image, "PNG")}
        for index, image in enumerate(images)
    ]
    page.set_input_files("input[type=file]", files)


def save_case(tab, diagnosis=None, patient=None):
    if diagnosis:
        tab.get_by_label(diagnosis, exact=True).check()
    if patient is not None:
        tab.get_by_label("Patient ID").fill(patient)
    with tab.expect_navigation() as navigation:
        tab.get_by_role("button", name="Save").click()
    return navigation.value.status


def test_result_links_to_its_case_which_needs_the_token(demo, browser, page, xray_image):
    assert page.url == f"{demo.address}/"
    upload_images(page, xray_image)
    with page.expect_popup() as popup:
        page.get_by_role("link", name="Record the diagnosis").click()
    case_tab = popup.value
    expect(case_tab.locator(".headline")).to_have_text(page.locator(".result h2").inner_text())
    expect(case_tab.get_by_alt_text("heat map")).not_to_have_js_property("naturalWidth", 0)
    assert browser.new_context().request.get(case_tab.url).status == 401


def test_stale_tab_writes_only_its_changes_and_reports_conflicts(demo, page, xray_image):
    case_id = post_file(demo, encode_image(xray_image[:-8], "PNG")).json()["case"]

    def get_stored_values():
        case = demo.get(f"/v1/cases/{case_id}").json()
        return case["diagnosis"], case["patient"]

    first, second, third = tabs = [page.context.new_page() for _ in range(3)]
    for tab in tabs:
        tab.goto(f"{demo.address}/page/cases/{case_id}")
    assert save_case(first, diagnosis="COVID-19") == save_case(second, patient="P1") == 200
    assert get_stored_values() == ("covid", "P1")

    assert save_case(third, diagnosis="Normal") == 409
    expect(third.get_by_role("alert")).to_contain_text("diagnosis was changed to covid")
    assert get_stored_values() == ("covid", "P1")
    assert save_case(third) == 200
    assert get_stored_values() == ("normal", "P1")
    assert save_case(third, diagnosis="None yet", patient="") == 200
    assert get_stored_values() == (None, "")


def test_table_and_csv_mark_cases_that_were_not_stored(demo, page, xray_image):
    with closing(sqlite3.connect(demo.database, isolation_level=None)) as database:
        database.execute("ALTER TABLE cases RENAME TO hidden")
        upload_images(page, xray_image[8:], xray_image[16:])
        expect(page.locator(".results").get_by_text("Not stored")).to_have_count(2)
        database.execute("ALTER TABLE hidden RENAME TO cases")
    url = page.get_by_role("link", name="Download CSV").get_attribute("href")
    rows = list(csv.DictReader(demo.get(url).text.splitlines()))
    assert ["could not be stored" in row["message"] for row in rows] == [True, True]
