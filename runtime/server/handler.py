"""The base of every route that does slow work."""

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aotpack.runtime.package.tasks import Task, require_task
from aotpack.runtime.server.errors import as_http_error
from aotpack.runtime.server.models import Wanted
from aotpack.runtime.server.protocol import ModelRequest
from aotpack.runtime.server.service import Service

Json = dict[str, Any]
RequestBody = TypeVar("RequestBody", bound=ModelRequest)

# A function in a value stands for its result. So a large reply never exists whole as objects,
# and other threads get their turn while it is encoded.
encode_json = json.JSONEncoder(
    separators=(",", ":"), check_circular=False, default=lambda make: make()
).encode


class Handler(Response, ABC, Generic[RequestBody]):
    """A response that does its own work, so that a disconnect cancels it at any stage."""

    task: ClassVar[Task | None] = None
    prompt_field: ClassVar[str] = "prompt"  # what this route's errors call the prompt

    def __init__(self, service: Service, request: RequestBody) -> None:
        super().__init__()
        if self.task:
            require_task(service.frontend.model, self.task)
        self.service, self.frontend, self.request = service, service.frontend, request

    @classmethod
    def wanted(cls, request: RequestBody) -> Wanted:
        """Picks the package, for a request that names none."""
        return cls.task

    @abstractmethod
    async def work(self, send: Send) -> Response | None:
        """What to send, unless it has been sent."""

    @property
    def model_name(self) -> str:
        return self.request.model or self.service.names[0]

    def envelope(self, id_prefix: str, kind: str) -> Json:
        return {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": self.model_name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.service.in_use():
            answering = asyncio.create_task(self._answer(scope, receive, send))
            leaving = asyncio.create_task(_until_disconnect(receive))
            try:
                await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                answering.cancel()
                await asyncio.wait([answering])  # the body counts against its budget until then

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self.work(send)
        except Exception as error:
            response = as_http_error(error, self.prompt_field).response(scope)
        if response:
            await response(scope, receive, send)


def json_response(body: Json) -> Response:
    return Response(encode_json(body), media_type="application/json")


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
