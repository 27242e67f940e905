"""The gateway's application, extended with the web UI."""

from collections.abc import Sequence

from fastapi import FastAPI

from lungserve_demo import case_routes, session_routes
from lungserve_demo.examples import Example
from lungserve_demo.gradio_adapter import mount_blocks
from lungserve_demo.page import Page
from lungserve_demo.rendering import read_static_file, render_template
from lungserve_demo.sessions import SessionStore
from lungserve_gateway.http import prediction_routes
from lungserve_gateway.http.app import build_app
from lungserve_gateway.http.server import ServerSettings
from lungserve_gateway.http.uploads import UploadLimiter


def build_demo_app(settings: ServerSettings, examples: Sequence[Example]) -> FastAPI:
    service = settings.build_service(prediction_routes.INTERFACE, session_routes.INTERFACE)
    upload_limiter, sessions = UploadLimiter(settings.limits, service.metrics), SessionStore()
    app = build_app(service, upload_limiter, settings.auth, "/page/uploads")
    app.include_router(session_routes.build_router(service, upload_limiter, sessions, examples))
    if service.history:
        app.include_router(case_routes.build_router(service.history))
    header = render_template("header", has_history=bool(service.history))
    drop_zone = render_template("drop_zone", examples=examples, max_bytes=settings.limits.max_bytes)
    page = Page(sessions, header, drop_zone, service.client.cards().values())
    mount_blocks(app, page.blocks, read_static_file("page.css"))
    return app
