"""The HTTP application."""

import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from aotpack.runtime.server import openapi, page
from aotpack.runtime.server.anthropic.errors import anthropic_error, is_anthropic_path
from aotpack.runtime.server.errors import HttpError, as_http_error
from aotpack.runtime.server.handler import Handler, Json
from aotpack.runtime.server.metrics import AllMetrics
from aotpack.runtime.server.middleware import AuthMiddleware, BodyBudget, GuardedRoute
from aotpack.runtime.server.models import Models
from aotpack.runtime.server.options import ServerOptions
from aotpack.runtime.server.responses.store import STORED_BODIES, ResponseStore
from aotpack.runtime.server.responses.stored_routes import add_stored_response_routes
from aotpack.runtime.server.routes import ALIASES, POST_ROUTES
from aotpack.runtime.server.vllm.tokenizer_info import add_tokenizer_info_route


def create_app(models: Models, options: ServerOptions) -> FastAPI:
    app = FastAPI(
        title="aotpack",
        version=version("aotpack"),
        docs_url=None,  # both of these pages load their scripts from a CDN
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses=openapi.refusal(openapi.Failure),
        exception_handlers={HTTPException: _refuse},
    )
    app.state.models = models
    app.state.max_body_size = options.max_body_size
    app.state.error_body = _error_body
    app.state.response_store = ResponseStore(STORED_BODIES * options.max_body_size)
    app.router.route_class = GuardedRoute
    for path in (*POST_ROUTES, *ALIASES):
        name, body, handler = POST_ROUTES[ALIASES.get(path, path)]
        refusal = openapi.refusal(openapi.AnthropicFailure) if is_anthropic_path(path) else None
        add = app.router.post(
            path, name=name, responses=refusal, include_in_schema=path not in ALIASES
        )
        add(_endpoint(models, body, handler))
    add_stored_response_routes(app.router, app.state.response_store)
    _add_model_routes(app.router, models)
    add_tokenizer_info_route(app.router, models)
    _add_operations_routes(app.router, models)
    page.add_page_routes(app.router, models)
    openapi.add_limits(app.openapi(), models)
    app.add_middleware(BodyBudget, options.max_body_size)
    if options.api_key:
        app.add_middleware(AuthMiddleware, options.api_key, {"/health", "/metrics", *page.FILES})
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
        )
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    return as_http_error(error).response(request.scope)


def _error_body(error: HttpError, path: str) -> Json:
    return anthropic_error(error) if is_anthropic_path(path) else error.body()


def _endpoint(models: Models, body: Any, handler: type[Handler[Any]]) -> Callable[..., Any]:
    async def endpoint(request: body) -> Response:
        return handler(models.resolve(request.model, handler.wanted(request)), request)

    return endpoint


def _add_model_routes(router: APIRouter, models: Models) -> None:
    started = int(time.time())

    def card(name: str) -> dict[str, Any]:
        service = models.resolve(name)
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "aotpack",
            "root": service.frontend.manifest["source"]["model"],
            "max_model_len": service.frontend.engine.max_model_len,
        }

    @router.get("/v1/models")
    @router.get("/v1/models/", include_in_schema=False)
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card(name) for name in models.names]}

    @router.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> dict[str, Any]:
        return card(model)


def _add_operations_routes(router: APIRouter, models: Models) -> None:
    @router.get("/health")
    async def health() -> Response:
        for service in models.services:
            if reason := service.client.health_error:
                raise HttpError(503, f"{service.names[0]}: {reason}")
        return Response()

    @router.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(AllMetrics(service.metrics for service in models.services))
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/version")
    async def show_version() -> dict[str, str]:
        return {"version": version("aotpack")}
