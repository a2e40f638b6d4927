"""The routes."""

import time
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from aotpack.runtime.server import openapi, page
from aotpack.runtime.server.errors import HttpError, as_http_error
from aotpack.runtime.server.middleware import (
    AuthenticationMiddleware,
    BodyBudgetMiddleware,
    GuardedRoute,
)
from aotpack.runtime.server.openai.chat import ChatHandler
from aotpack.runtime.server.openai.completions import CompletionHandler
from aotpack.runtime.server.openai.protocol import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from aotpack.runtime.server.options import ServerOptions
from aotpack.runtime.server.service import Service
from aotpack.runtime.server.vllm import pooling
from aotpack.runtime.server.vllm import tokenization as tokenizing
from aotpack.runtime.server.vllm.protocol import (
    EmbeddingRequest,
    InputRequest,
    RerankRequest,
    ScoreRequest,
)


def create_app(service: Service, options: ServerOptions) -> FastAPI:
    app = FastAPI(
        title="aotpack",
        version=version("aotpack"),
        docs_url=None,  # both of these pages load their scripts from a CDN
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses={"4XX": {"model": openapi.Failure, "description": "The request is refused"}},
        exception_handlers={HTTPException: _refuse},
    )
    app.state.service = service
    app.state.max_body_size = options.max_body_size
    app.router.route_class = GuardedRoute
    _add_openai_routes(app.router, service)
    _add_pooling_routes(app.router, service)
    _add_tokenizer_routes(app.router, service)
    _add_operations_routes(app.router, service)
    page.add_page_routes(app.router, service)
    openapi.add_limits(app.openapi(), service)
    app.add_middleware(BodyBudgetMiddleware, options.max_body_size)
    if options.api_key:
        app.add_middleware(
            AuthenticationMiddleware, options.api_key, {"/health", "/metrics", *page.FILES}
        )
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
        )
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    return as_http_error(error).response()


def _add_openai_routes(router: APIRouter, service: Service) -> None:
    started = int(time.time())

    def card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "aotpack",
            "root": service.frontend.manifest["source"]["model"],
            "max_model_len": service.frontend.engine.max_model_len,
        }

    @router.post("/v1/chat/completions")
    async def create_chat_completion(request: ChatRequest) -> Response:
        return ChatHandler(service, request)

    @router.post("/v1/completions")
    async def create_completion(request: CompletionRequest) -> Response:
        return CompletionHandler(service, request)

    @router.get("/v1/models")
    @router.get("/v1/models/", include_in_schema=False)
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card(name) for name in service.names]}

    @router.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> dict[str, Any]:
        service.check_model(model)
        return card(model)


def _add_pooling_routes(router: APIRouter, service: Service) -> None:
    @router.post("/v1/embeddings")
    async def create_embedding(request: EmbeddingRequest) -> Response:
        return pooling.EmbeddingHandler(service, request)

    @router.post("/classify")
    async def classify(request: InputRequest) -> Response:
        return pooling.ClassifyHandler(service, request)

    @router.post("/score")
    @router.post("/v1/score", include_in_schema=False)
    async def score(request: ScoreRequest) -> Response:
        return pooling.ScoreHandler(service, request)

    @router.post("/v1/rerank")
    @router.post("/rerank", include_in_schema=False)
    @router.post("/v2/rerank", include_in_schema=False)
    async def rerank(request: RerankRequest) -> Response:
        return pooling.RerankHandler(service, request)


def _add_tokenizer_routes(router: APIRouter, service: Service) -> None:
    @router.post("/tokenize")
    async def tokenize(request: TokenizeRequest) -> Response:
        return tokenizing.TokenizeHandler(service, request)

    @router.post("/detokenize")
    async def detokenize(request: DetokenizeRequest) -> Response:
        return await service.run_in_thread(tokenizing.detokenize, service, request)


def _add_operations_routes(router: APIRouter, service: Service) -> None:
    @router.get("/health")
    async def health() -> Response:
        if health_error := service.client.health_error:
            raise HttpError(503, health_error)
        return Response()

    @router.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(service.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/version")
    async def show_version() -> dict[str, str]:
        return {"version": version("aotpack")}
