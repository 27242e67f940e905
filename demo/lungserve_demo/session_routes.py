"""Uploads and result images. They bypass Gradio's cache, a shared directory that retains files."""

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal
from urllib.parse import unquote

import anyio
from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse

from lungserve import Failure, Prediction, ServerError
from lungserve.imaging.decoding import get_source_name
from lungserve.imaging.memory_files import find_inputs_in_memory
from lungserve.model_card import Modality
from lungserve_demo.examples import Example
from lungserve_demo.rendering import render_template
from lungserve_demo.results_csv import encode_results_csv
from lungserve_demo.sessions import Session, SessionStore
from lungserve_gateway.http.errors import NotFoundError
from lungserve_gateway.http.uploads import UploadForm, UploadLimiter
from lungserve_gateway.outputs import heatmap
from lungserve_gateway.service import PredictionService

INTERFACE = "page"

ModalityChoice = Literal["auto", Modality]
_EXPIRED = "These results have been deleted. Drop the files again."


def build_router(
    service: PredictionService,
    upload_limiter: UploadLimiter,
    sessions: SessionStore,
    examples: Sequence[Example],
) -> APIRouter:
    router = APIRouter(prefix="/page", include_in_schema=False)

    def stream_progress(
        session: Session, results: Iterator[Prediction | Failure], total: int
    ) -> Response:
        """Respond with a JSON line for each result, and then one with the session's key."""

        async def generate_lines() -> AsyncIterator[str]:
            while result := await anyio.to_thread.run_sync(
                next, results, None, limiter=upload_limiter.thread_limiter
            ):
                session.add_result(result)
                yield json.dumps({"done": len(session.results), "total": total}) + "\n"
            sessions.add(session)
            yield json.dumps({"key": session.key}) + "\n"

        return StreamingResponse(generate_lines(), media_type="application/x-ndjson")

    async def receive_form(request: Request) -> AsyncIterator[UploadForm]:
        async with upload_limiter.receive_form(request, INTERFACE) as form:
            yield form

    async def get_session(key: str) -> Session:
        if session := sessions.get(key):
            return session
        raise NotFoundError(_EXPIRED)

    @router.post("/uploads")
    def predict_uploads(
        form: Annotated[UploadForm, Depends(receive_form)], modality: ModalityChoice = "auto"
    ) -> Response:
        # drop_zone.js percent-encodes each name, because browsers alter some characters.
        files = [replace(file, path=unquote(file.path)) for file in form.files]
        sources, skipped_files = find_inputs_in_memory(files)
        results = service.predict_many(sources, {"modality": modality, "heatmap": True}, INTERFACE)
        return stream_progress(Session(skipped_files=skipped_files), results, len(sources))

    @router.post("/examples/{index}")
    def predict_example(index: int, modality: ModalityChoice = "auto") -> Response:
        if not 0 <= index < len(examples):
            raise NotFoundError(f"There is no example {index}.")
        source = examples[index].source
        # Not counted in the metrics, where one image that is clicked all day would look like drift.
        result = service.predict_unrecorded(source, {"modality": modality, "heatmap": True})
        # The server's directory must not reach the user.
        return stream_progress(Session(), iter([replace(result, path=get_source_name(source))]), 1)

    @router.get("/sessions/{key}/{row}/{frame_index}/{view}.png")
    def get_image(
        session: Annotated[Session, Depends(get_session)],
        row: int,
        frame_index: int,
        view: Literal["original", "enhanced", "overlay"],
    ) -> Response:
        result = session.results[row] if 0 <= row < len(session.results) else None
        if not (isinstance(result, Prediction) and 0 <= frame_index < result.frames):
            raise NotFoundError(_EXPIRED)
        if (frame := result.frame_scores[frame_index]).original is None:
            raise NotFoundError(_EXPIRED)
        image = getattr(heatmap.render_views(frame, result.card), view)
        return Response(heatmap.encode_png(image), media_type="image/png")

    @router.get("/sessions/{key}/results.csv")
    def download_csv(session: Annotated[Session, Depends(get_session)]) -> Response:
        headers = {"Content-Disposition": 'attachment; filename="lungserve-results.csv"'}
        return Response(encode_results_csv(session), headers=headers, media_type="text/csv")

    # A closing tab can only send a POST.
    @router.post("/sessions/{key}/delete", status_code=204)
    async def delete_session(key: str) -> None:
        sessions.discard(key)

    @router.get("/cards")
    def list_cards() -> HTMLResponse:
        try:
            return HTMLResponse(render_template("cards", cards=service.client.cards(), error=None))
        except ServerError as error:
            return HTMLResponse(render_template("cards", cards={}, error=error), 503)

    return router
