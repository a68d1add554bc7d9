"""The routes."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from cuvee.server.batching import RequestBatcher
from cuvee.server.calls import MethodCall, RequestError
from cuvee.server.metrics import Metrics
from cuvee.server.middleware import AccessMiddleware, MonitoringMiddleware, create_error_response
from cuvee.server.model_reloader import ModelLoader
from cuvee.server.openapi import DOCUMENTATION_PAGE, build_openapi_document
from cuvee.server.schemas import SERVED_METHODS, get_body_classes
from cuvee.server.settings import WorkerSettings

MAX_BODY_SIZE = 2**21
_MAX_REPORTED_ERRORS = 10
_MAX_REPORTED_KEY_LENGTH = 100


def create_app(loader: ModelLoader, settings: WorkerSettings, lifespan: Callable[..., Any]) -> ASGIApp:
    """Return the ASGI application that serves the current model of `loader`."""
    batcher, metrics = RequestBatcher(), Metrics(loader)

    async def call_method(request: Request) -> Response:
        served, path = loader.served, request.scope["path"]
        method_name, body_classes = path.removeprefix("/"), get_body_classes(type(served.model))
        if method_name not in body_classes:
            raise HTTPException(404, f"This model has only the routes /{', /'.join(body_classes)}.")
        try:
            contents = await _read_body(request)
            body = body_classes[method_name].model_validate_json(contents)
            table = await batcher.execute(MethodCall(served, method_name, body, len(contents)))
        except ValidationError as error:
            return _report_validation_error(error)
        except RequestError as error:
            return create_error_response(422, [(["body", error.field_name], str(error))])
        metrics.record_basis(path, table)
        headers = {"Cuvee-Model": served.modified_at.isoformat()}
        return Response(table.write_json(), headers=headers, media_type="application/json")

    async def get_health(_: Request) -> Response:
        return JSONResponse({"status": "ok", "model": loader.served.modified_at.isoformat()})

    def get_metrics(_: Request) -> Response:
        return Response(metrics.render_text(), media_type=CONTENT_TYPE_LATEST)

    def get_openapi_document(_: Request) -> Response:
        body_classes = get_body_classes(type(loader.served.model))
        return JSONResponse(build_openapi_document(body_classes, has_token=settings.token is not None))

    routes = [
        *(Route(f"/{name}", call_method, methods=["POST"]) for name in SERVED_METHODS),
        Route("/health", get_health, methods=["GET", "HEAD"]),
        Route("/metrics", get_metrics),
        Route("/openapi.json", get_openapi_document),
        Route("/docs", HTMLResponse(DOCUMENTATION_PAGE), methods=["GET"]),
    ]
    app = Starlette(
        routes=routes,
        middleware=[Middleware(AccessMiddleware, token=settings.token)],
        exception_handlers={HTTPException: _report_http_error},
        lifespan=lifespan,
    )
    # As the outermost layer, it also records the response to an unhandled exception.
    return MonitoringMiddleware(app, metrics, [route.path for route in routes], settings.access_log)


async def _read_body(request: Request) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with 'Content-Type: application/json'.")
    size_error = f"The body must have at most {MAX_BODY_SIZE:,} bytes. Send several requests."
    if int(request.headers.get("content-length", 0)) > MAX_BODY_SIZE:
        raise HTTPException(413, size_error)
    contents = bytearray()
    try:
        async for chunk in request.stream():  # A chunked body has no Content-Length.
            contents += chunk
            if len(contents) > MAX_BODY_SIZE:
                raise HTTPException(413, size_error)
    except ClientDisconnect:
        raise HTTPException(400, "The body is incomplete.") from None
    return bytes(contents)


def _report_validation_error(error: ValidationError) -> Response:
    """Return the locations and messages of `error` without the input, which may be large."""
    errors = []
    for detail in error.errors(include_input=False, include_url=False)[:_MAX_REPORTED_ERRORS]:
        location = [key[:_MAX_REPORTED_KEY_LENGTH] if isinstance(key, str) else key for key in detail["loc"]]
        errors.append((["body", *location], detail["msg"]))
    return create_error_response(422, errors)


async def _report_http_error(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    location = {404: ["path"], 405: ["path"], 415: ["header", "content-type"]}.get(error.status_code, ["body"])
    return create_error_response(error.status_code, [(location, error.detail)], error.headers)
