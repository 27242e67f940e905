"""The ASGI application: the API, its docs and the metrics."""

from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from lungserve import LungserveError
from lungserve_gateway.http import case_routes, prediction_routes
from lungserve_gateway.http.auth import AuthConfig, AuthMiddleware
from lungserve_gateway.http.body_limit import BodySizeLimitMiddleware
from lungserve_gateway.http.errors import InternalErrorMiddleware, handle_exception
from lungserve_gateway.http.uploads import UploadLimiter
from lungserve_gateway.outputs.display_names import RESEARCH_ONLY
from lungserve_gateway.service import PredictionService

_SECURITY_SCHEMES = {
    "token": {"type": "http", "scheme": "bearer"},
    "login": {"type": "http", "scheme": "basic"},
}


def build_app(
    service: PredictionService, upload_limiter: UploadLimiter, auth: AuthConfig, *upload_paths: str
) -> FastAPI:
    """`upload_paths` are further routes whose body size `upload_limiter` limits."""
    app = FastAPIOffline(
        title="lungserve",
        version=version("lungserve"),
        summary="Classify chest X-rays, CT and lung ultrasound.",
        description=RESEARCH_ONLY,
        redoc_url=None,
        static_url="/docs/static",
        # Swagger UI would send the schema's address to a validator on the internet.
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys(
            (LungserveError, HTTPException, RequestValidationError), handle_exception
        ),
    )
    history = service.history
    history_token = history.get_access_token() if history and auth.is_open else None
    exempt_paths = {prediction_routes.PREDICT_PATH, *upload_paths}
    app.add_middleware(BodySizeLimitMiddleware, exempt_paths=exempt_paths)
    app.add_middleware(InternalErrorMiddleware)
    app.add_middleware(AuthMiddleware, config=auth, history_token=history_token)
    app.include_router(prediction_routes.build_router(service, upload_limiter))
    if history:
        app.include_router(case_routes.build_router(history))

    @app.get("/metrics", include_in_schema=False)
    def get_metrics() -> Response:
        text = generate_latest(service.metrics.exposed_registry)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    if history or not auth.is_open:
        # FastAPI documents only the security of dependencies, not that of middleware.
        schema = app.openapi()
        schema["components"]["securitySchemes"] = _SECURITY_SCHEMES
        schema["security"] = [{name: []} for name in _SECURITY_SCHEMES] + [{}] * auth.is_open
        app.openapi = lambda: schema  # type: ignore[method-assign]
    return app
