"""The routes for predictions, models and health."""

import base64
import time
from typing import cast

import anyio
from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError

from lungserve import Failure, LungserveError, Prediction, ServerError, UnavailableError
from lungserve.imaging.memory_files import find_inputs_in_memory
from lungserve.inference.thresholds import OptionError
from lungserve_gateway.http import schemas
from lungserve_gateway.http.auth import LIVENESS_PATH, READINESS_PATH
from lungserve_gateway.http.errors import (
    STATUS_BY_KIND,
    BadRequestError,
    build_error_response,
    handle_exception,
)
from lungserve_gateway.http.schemas import describe_errors
from lungserve_gateway.http.uploads import UploadForm, UploadLimiter
from lungserve_gateway.outputs.heatmap import encode_png, get_key_frame, render_views
from lungserve_gateway.service import PredictionService, PredictOptions

INTERFACE, PREDICT_PATH = "api", "/v1/predict"
READINESS_TIMEOUT_S = 1.0


def build_router(service: PredictionService, upload_limiter: UploadLimiter) -> APIRouter:
    # A route's `name` is its operation ID, after which generated clients name their methods.
    router = APIRouter()

    @router.post(
        PREDICT_PATH,
        response_model=schemas.PredictionResponse,
        responses=describe_errors(*(kind for kind in STATUS_BY_KIND if kind != "not_found")),
        openapi_extra={"requestBody": schemas.describe_prediction_body()},
    )
    async def predict(request: Request) -> Response:
        """Classify one image, clip or volume. The body is that of `lungserve predict --json`."""
        start, response = time.perf_counter(), None
        try:
            async with upload_limiter.receive_form(request, INTERFACE) as form:
                response = await anyio.to_thread.run_sync(
                    _predict_form, service, form, limiter=upload_limiter.thread_limiter
                )
        except (LungserveError, RequestValidationError) as error:
            response = await handle_exception(request, error)
        finally:
            status = response.status_code if response else STATUS_BY_KIND["internal"]
            service.metrics.record_request(status, time.perf_counter() - start)
        return response

    model_errors = ("unauthorized", "forbidden", "bad_gateway", "unavailable", "timeout")

    @router.get("/v1/models", name="models", responses=describe_errors(*model_errors))
    def list_models() -> schemas.ModelList:
        """The live version of each model, with its card."""
        models = [
            schemas.ServedModel(name=model.name, version=model.version, card=card)
            for model, card in service.client.cards().items()
        ]
        return schemas.ModelList(models=models)

    @router.get(LIVENESS_PATH, name="live", openapi_extra={"security": []})
    async def check_liveness() -> schemas.Health:
        """Whether the gateway runs, regardless of the engine."""
        return schemas.Health(status="live")

    @router.get(
        READINESS_PATH,
        name="ready",
        responses=describe_errors("unavailable"),
        openapi_extra={"security": []},
    )
    def check_readiness() -> schemas.Health:
        """Whether the engine has loaded its models."""
        try:
            service.client.wait_until_ready(READINESS_TIMEOUT_S)
        except ServerError as error:
            # The route is unauthenticated, so the message omits Triton's address.
            raise UnavailableError(f"The models are not ready ({error.kind}).") from error
        return schemas.Health(status="ready")

    return router


def _predict_form(service: PredictionService, form: UploadForm) -> JSONResponse:
    try:
        options = cast(PredictOptions, dict(schemas.PredictionFields.model_validate(form.fields)))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from error
    inputs, _ = find_inputs_in_memory(form.files)
    if len(inputs) > 1:
        raise BadRequestError(
            f"The upload contains {len(inputs)} inputs. Send one image, clip or CT series."
        )
    try:
        result = service.predict(inputs[0], options, INTERFACE)
    except OptionError as error:
        raise BadRequestError(f"{error}.") from error
    if isinstance(result, Failure):
        return build_error_response(result)
    heatmap = {"heatmap": _build_heatmap(result).model_dump()} if options["heatmap"] else {}
    return JSONResponse(result.to_dict() | heatmap)


def _build_heatmap(prediction: Prediction) -> schemas.HeatMap:
    frame = get_key_frame(prediction)
    views = render_views(frame, prediction.card)
    return schemas.HeatMap(
        frame=frame.number,
        classes=list(views.classes),
        overlay_png=base64.b64encode(encode_png(views.overlay)).decode(),
        original_png=base64.b64encode(encode_png(views.original)).decode(),
        values=views.heat.astype(float).round(3).tolist(),
        box=list(views.box),
    )
