"""The routes that a server has outside ZeroGPU, beside Gradio's: /v1, /health and /metrics."""

from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from h3_engine.errors import H3Error, InputError
from h3_engine.schema.validators import make_value_error
from h3_studio.api.auth import is_cross_site
from h3_studio.api.http_errors import make_error_response
from h3_studio.api.metrics import create_metrics_registry
from h3_studio.api.videos import make_video_router
from h3_studio.service.generation import GenerationService

_CODES_BY_STATUS = {404: "not_found", 405: "method_not_allowed"}


def make_rest_routes(service: GenerationService) -> list[Route]:
    """Return routes for Gradio's app. They lead to a separate app, which has its own errors and OpenAPI document."""
    app = FastAPI(
        title="MiniMax H3 Studio",
        version="1",
        openapi_url="/v1/openapi.json",
        docs_url=None,  # these two pages load their scripts from another site
        redoc_url=None,
        exception_handlers=dict.fromkeys((H3Error, HTTPException, RequestValidationError), _handle_error),
        generate_unique_id_function=lambda route: route.name,
    )
    app.include_router(make_video_router(service), dependencies=[Depends(_reject_cross_site_request)])
    registry = create_metrics_registry(service)

    @app.get("/health")
    async def get_health() -> JSONResponse:
        """Answers 200 while a worker has the model loaded, and 503 otherwise. Needs no key."""
        is_healthy = service.executor.count_live_workers() > 0
        return JSONResponse({"status": "ok" if is_healthy else "no_workers"}, 200 if is_healthy else 503)

    @app.get("/metrics", response_class=Response)
    def get_metrics() -> Response:
        """Returns the metrics in Prometheus's text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return [Route(path, app) for path in ("/v1/{path:path}", "/health", "/metrics")]


async def _reject_cross_site_request(request: Request) -> None:
    """A browser sends any site's form without asking the server first. It cannot add a bearer token to one."""
    if is_cross_site(request) and not request.headers.get("authorization", "").lower().startswith("bearer "):
        raise InputError("A page of another site must send an Authorization: Bearer header.", code="cross_site_request")


async def _handle_error(request: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError):
        details = error.errors()[0]
        name = str(details["loc"][-1])
        error = make_value_error(name, details["input"], details["msg"].replace("Input should", "it should"), name)
    elif isinstance(error, HTTPException):
        error = InputError(
            f"{error.detail.rstrip('.')}; see /v1/openapi.json.", code=_CODES_BY_STATUS.get(error.status_code)
        )
    return make_error_response(error)
