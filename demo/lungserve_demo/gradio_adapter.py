"""Every use of Gradio's internals: it is mounted without its file cache and session state."""

import re

import gradio as gr
from fastapi import FastAPI
from gradio.blocks import Block
from gradio.state_holder import SessionState, StateHolder
from starlette.types import Receive, Scope, Send

__all__ = ["Block", "mount_blocks"]

# Gradio's other routes store uploads, serve files or call other hosts.
_ALLOWED_PATHS = re.compile(
    r"/(config|theme\.css|robots\.txt|manifest\.json|favicon\.ico|(assets|static|svelte)/.+"
    r"|gradio_api/(app_id|info|run/predict))?"
)
_THEME = gr.themes.Base(
    primary_hue="sky",
    neutral_hue="slate",
    font=["system-ui", "sans-serif"],
    font_mono=["ui-monospace", "monospace"],
)


class _StatelessStateHolder(StateHolder):
    """Gradio would keep each tab's last outputs, file names included, until the process ends."""

    def __getitem__(self, session_id: str) -> SessionState:
        return SessionState(self.blocks)


def mount_blocks(app: FastAPI, blocks: gr.Blocks, css: str) -> None:
    """Serve `blocks` at `/`. Paths that the page does not need keep the API's 404 response."""
    wrapper = gr.mount_gradio_app(
        FastAPI(openapi_url=None, lifespan=app.router.lifespan_context),
        blocks,
        "/",
        theme=_THEME,
        css=css,
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        show_error=False,
        ssr_mode=False,
        pwa=False,
        mcp_server=False,
    )
    app.router.lifespan_context = wrapper.router.lifespan_context
    gradio_app, not_found = wrapper.routes[-1].app, app.router.default
    gradio_app.state_holder = _StatelessStateHolder()  # type: ignore[no-untyped-call]
    gradio_app.state_holder.set_blocks(blocks)

    async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
        handler = gradio_app if _ALLOWED_PATHS.fullmatch(scope["path"]) else not_found
        await handler(scope, receive, send)

    app.router.default = dispatch_request
