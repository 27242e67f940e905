"""The middleware of the application, called in process."""

import logging

import pytest
from fastapi.testclient import TestClient

from lungserve_gateway.history.store import open_history
from lungserve_gateway.http.app import build_app
from lungserve_gateway.http.auth import AuthConfig
from lungserve_gateway.http.uploads import UploadLimiter, UploadLimits
from lungserve_gateway.service import PredictionService
from support.http_server import parse_error, post_file, scrape_metrics, sum_samples

BEARER = {"Authorization": "Bearer secret"}


class PanicException(BaseException):
    """Like the exception that PyO3 raises when Rust code panics."""


@pytest.fixture
def history(tmp_path):
    with open_history(str(tmp_path / "history.db")) as history:
        yield history


@pytest.fixture
def create_http(embedded_client):
    def create(history=None, **credentials):
        service = PredictionService(embedded_client, ("api",), history)
        limiter = UploadLimiter(UploadLimits(), service.metrics)
        app = build_app(service, limiter, AuthConfig(**credentials))
        return TestClient(app, base_url="http://localhost", follow_redirects=False)

    return create


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({}, "needs a token or a login"),
        ({"LUNGSERVE_API_TOKEN": " "}, "needs a token or a login"),
        ({"LUNGSERVE_API_TOKEN_FILE": "/dev/null"}, "must hold one line"),
        ({"LUNGSERVE_LOGIN": "ops:"}, "user:password"),
    ],
)
def test_non_loopback_host_requires_a_credential(monkeypatch, env, message):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        AuthConfig.load("0.0.0.0")


def test_cross_site_requests_are_forbidden(create_http):
    http = create_http(token="secret")
    for headers in ({"Sec-Fetch-Site": "cross-site"}, {"Origin": "http://other.example"}):
        assert parse_error(http.post("/v1/predict", headers=BEARER | headers)) == (403, "forbidden")
    navigation = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
    assert http.get("/docs", headers=BEARER | navigation).status_code == 200


@pytest.mark.parametrize("header", ["Host", "Forwarded", "Via", "X-Forwarded-Proto", "X-Real-IP"])
def test_proxy_or_other_host_name_requires_a_credential(create_http, header):
    headers = BEARER | {header: "other.example"}
    assert parse_error(create_http().get("/v1/models", headers=headers)) == (403, "forbidden")
    assert create_http(token="secret").get("/v1/models", headers=headers).status_code == 200


@pytest.mark.parametrize("path", ["/v1/cases", "/page/cases/1"])
def test_history_requires_the_login_if_one_is_set(create_http, history, path):
    http = create_http(history, token="secret", login="ops:password")
    for invalid in (None, ("anyone", "secret"), ("anyone", history.get_access_token())):
        assert parse_error(http.get(path, auth=invalid)) == (401, "unauthorized")
    assert parse_error(http.get(path, headers=BEARER)) == (401, "unauthorized")
    # Only `lungserve demo` has the second route.
    expected_status = 200 if path == "/v1/cases" else 404
    assert http.get(path, auth=("ops", "password")).status_code == expected_status


def test_history_accepts_the_api_token_if_no_login_is_set(create_http, history):
    http = create_http(history, token="secret")
    assert http.get("/v1/cases", headers=BEARER).status_code == 200
    assert http.get("/v1/cases", auth=("anyone", history.get_access_token())).status_code == 401


def test_history_requires_its_generated_token_on_loopback(create_http, history, png):
    http, token = create_http(history), history.get_access_token()
    path = f"/v1/cases/{post_file(http, png).json()['case']}"
    routes = [("GET", "/v1/cases"), ("POST", "/v1/cases/search"), ("GET", "/page/cases")]
    for method, url in [*routes, ("GET", f"{path}/image"), ("PATCH", path), ("DELETE", path)]:
        assert parse_error(http.request(method, url, headers=BEARER)) == (401, "unauthorized")
    assert http.get(f"/v1/cases?token={token}").status_code == 401
    assert http.get(path, headers={"Authorization": f"Bearer {token}"}).status_code == 200
    assert http.get(path, auth=("anyone", token)).status_code == 200


def test_sign_in_sets_a_cookie_that_rotation_invalidates(create_http, history):
    http = create_http(history)
    assert parse_error(http.get("/?token=é")) == (403, "forbidden")
    assert not http.cookies
    response = http.get(f"/?token={history.get_access_token()}")
    assert (response.status_code, response.headers["Location"]) == (303, "/")
    assert "HttpOnly" in response.headers["Set-Cookie"]
    assert http.get("/v1/cases").status_code == 200
    cookie = {"Cookie": response.headers["Set-Cookie"].partition(";")[0]}
    assert create_http(history).get("/v1/cases", headers=cookie).status_code == 200
    assert http.get("/v1/cases", headers={"Cookie": f"{cookie['Cookie']}0"}).status_code == 401
    history.get_access_token(rotate=True)
    assert create_http(history).get("/v1/cases", headers=cookie).status_code == 401


@pytest.mark.parametrize("error_class", [ValueError, MemoryError, PanicException])
def test_unexpected_exception_is_a_json_500_and_its_message_is_not_logged(
    create_http, embedded_client, png, monkeypatch, caplog, error_class
):
    patient_name = "Lovelace"

    def raise_error(*_, **__):
        raise error_class(patient_name)

    monkeypatch.setattr(embedded_client, "predict", raise_error)
    caplog.set_level(logging.DEBUG)
    # TestClient re-raises any exception that would reach uvicorn and its log.
    response = post_file(http := create_http(), png)
    assert parse_error(response) == (500, "internal")
    assert f"{error_class.__name__} in" in caplog.text
    assert patient_name not in response.text + caplog.text
    assert sum_samples(scrape_metrics(http), "http_request_seconds_count", status="500") == 1
