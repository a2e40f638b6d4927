"""The page at `/`, for trying a package."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from aotpack.runtime.package.tasks import tasks_of
from aotpack.runtime.server.models import Models

_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript"}
# By path, each file's name and type. They need no API key, since the page is where it is typed.
FILES = {"/": ("index.html", "text/html")} | {
    f"/{file.name}": (file.name, media_type)
    for file in files(__name__).iterdir()
    if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
}
_HEADERS = {
    # The browser itself then refuses anything from outside, and any script in a model's text.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_page_routes(router: APIRouter, models: Models) -> None:
    for path, (name, media_type) in FILES.items():
        router.add_api_route(path, _file(name, media_type), include_in_schema=False)

    @router.get("/package")
    async def describe_package(model: str | None = None) -> dict[str, Any]:
        service = models.resolve(model or models.names[0])
        frontend = service.frontend
        manifest, pooling = frontend.manifest, frontend.model.get("pooling")
        return {
            "name": service.names[0],
            "sha256": await service.package_sha256(),
            "source": manifest["source"],
            "producer": manifest["producer"],
            "target": manifest["target"],
            "weights": manifest["weights"],
            "device": frontend.engine.executor.device,
            "max_model_len": frontend.engine.max_model_len,
            "tasks": tasks_of(frontend.model),
            "labels": pooling["labels"] if pooling else [],
            "can_chat": frontend.prompts.can_chat,
            "takes_images": frontend.prompts.takes_images,
            "verification": {k: v for k, v in manifest["verification"].items() if k != "sample"},
        }


def _file(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = files(__name__).joinpath(name).read_bytes()

    async def send() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return send
