"""The routes."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import metadata, resources
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from fleetwing.core.errors import FleetwingError
from fleetwing.server.adapters import add_adapter_routes
from fleetwing.server.bodies import Receiver, decode
from fleetwing.server.errors import HttpError
from fleetwing.server.exchange import Answer, Endpoint, Exchange, encode
from fleetwing.server.gate import Gate
from fleetwing.server.metrics import Metrics
from fleetwing.server.protocols import ENDPOINTS
from fleetwing.server.service import Service

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page/chat.js": ("chat.js", "text/javascript"),
    "/page/markdown.js": ("markdown.js", "text/javascript"),
    "/page/chat.css": ("chat.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_QUICK_BYTES = 2**18  # A body up to here is decoded on the event loop, in about a millisecond.
_IMAGE = re.compile(rb'"(?:image_url|image|input_image)"')


def build_app(service: Service) -> ASGIApp:
    # FastAPI's documentation pages would fetch scripts from elsewhere.
    app = FastAPI(title="Fleetwing", version=_version(), docs_url=None, redoc_url=None)
    receiver = Receiver(service.settings.max_body_bytes)
    posts = {path: _post_route(service, receiver, entry) for path, entry in ENDPOINTS.items()}
    for path, route in posts.items():
        app.add_api_route(path, route, methods=["POST"], summary=ENDPOINTS[path].summary)
    _add_status_routes(app, service)
    if service.settings.allow_runtime_lora_updating:
        add_adapter_routes(app, service, receiver)
    for path, (name, kind) in _PAGE.items():
        app.add_route(path, partial(_page_file, name, kind), ["GET"], name, False)
    for failure in (HttpError, FleetwingError, HTTPException, Exception):
        app.add_exception_handler(failure, _error_response)
    app.openapi = partial(_with_bodies, app.openapi)  # type: ignore[method-assign]

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """The POST routes use nothing of FastAPI's stack, which costs more than they do."""
        if scope.get("method") == "POST" and scope["path"] in posts:
            response = await posts[scope["path"]](Request(scope, receive))
            await response(scope, receive, send)
        else:
            await app(scope, receive, send)

    gate: ASGIApp = Gate(dispatch, service.settings.api_key, {"/health", *_PAGE})
    if origins := service.settings.allowed_origins:
        exposed = ["x-request-id", "retry-after"]
        return CORSMiddleware(gate, origins, ["GET", "POST"], ["*"], expose_headers=exposed)
    return gate


def _post_route(
    service: Service, receiver: Receiver, endpoint: Endpoint
) -> Callable[[Request], Awaitable[Response]]:
    async def route(request: Request) -> Response:
        data, request_id = await receiver.receive(request), request.scope["fleetwing.id"]
        body: Any = decode(data, endpoint.body) if len(data) <= _QUICK_BYTES else None

        def handle() -> Any:
            decoded = decode(data, endpoint.body) if body is None else body
            result = endpoint.handle(service, decoded, request_id)
            return result if isinstance(result, Answer) else _json(result)

        if body is not None and endpoint.quick(body):
            result = handle()
        else:
            slow = service.intake.accepts_images and _IMAGE.search(data) is not None
            result = await service.off_loop(handle, len(data), slow=slow)
        return Exchange(service, result) if isinstance(result, Answer) else result

    return route


def _add_status_routes(app: FastAPI, service: Service) -> None:
    registry = CollectorRegistry()
    registry.register(Metrics(service))

    def card(name: str) -> dict[str, Any]:
        intake = service.intake_for(name)
        return {
            "id": name or service.model,
            "object": "model",
            "created": service.created,
            "owned_by": "fleetwing",
            "max_model_len": service.client.info.max_model_len,
            "accepts_images": intake.accepts_images,
        } | ({"parent": service.model} if intake.adapter else {})

    @app.get("/health", summary="200 while requests can run, else 503")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        if service.client.fault is not None:
            raise HttpError(503, service.client.fault)
        return _json({"status": "ok"})

    @app.get("/v1/models", summary="List the served model and its adapters")
    async def models() -> Response:
        return _json(
            {"object": "list", "data": [card(name) for name in (service.model, *service.adapters)]}
        )

    @app.get("/v1/models/{name:path}", summary="Describe the served model or an adapter")
    async def model(name: str) -> Response:
        return _json(card(name))

    @app.get("/version", summary="Fleetwing's version")
    async def version() -> Response:
        return _json({"version": app.version})

    @app.get("/metrics", summary="Prometheus metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4")


async def _page_file(name: str, kind: str, request: Request) -> Response:
    data = (resources.files("fleetwing.server") / "page" / name).read_bytes()
    return Response(data, headers=_PAGE_HEADERS, media_type=kind)


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = HttpError(error.status_code, f"{error.detail}: {request.method} {path[:200]}")
    return HttpError.of(error).response(path)


def _with_bodies(describe: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Bodies are decoded by msgspec, which FastAPI cannot see into."""
    document = describe()
    references, schemas = msgspec.json.schema_components(
        [endpoint.body for endpoint in ENDPOINTS.values()],
        ref_template="#/components/schemas/{name}",
    )
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
    for path, reference in zip(ENDPOINTS, references, strict=True):
        content = {"application/json": {"schema": reference}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return document


def _json(value: Any) -> Response:
    return Response(encode(value), media_type="application/json")


def _version() -> str:
    try:
        return metadata.version("fleetwing")
    except metadata.PackageNotFoundError:  # Run from a source tree.
        return "unknown"
