"""Gives requests to the server's handlers, with no HTTP between."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError
from starlette.types import Message

from aotpack.runtime.errors import EngineError
from aotpack.runtime.server.errors import HttpError, as_http_error, from_invalid_body
from aotpack.runtime.server.handler import Json
from aotpack.runtime.server.models import Models
from aotpack.runtime.server.routes import ALIASES, POST_ROUTES

_BODIES = {path: TypeAdapter[Any](route.body) for path, route in POST_ROUTES.items()}
_TRY_AGAIN = 429
_LONGEST_WAIT_SECONDS = 1  # room is also made when a picture has been decoded


class Client:
    def __init__(self, models: Models) -> None:
        self._models, (self.service,) = models, models.services
        self._turn = asyncio.Lock()
        self._one_ended = asyncio.Event()

    async def post(self, path: str, body: Any) -> Json:
        """Waits for room. An HttpError is this request's own, and an EngineError ends the batch."""
        request = await self.service.run_in_thread(self.validated, path, body)
        while True:
            try:
                return await self._answer(path, request)
            except HttpError as error:
                if failure := self.service.client.thread.failure:
                    raise EngineError(str(failure)) from None
                if error.status_code != _TRY_AGAIN:
                    raise
            await self._wait_for_room()

    def validated(self, path: str, body: Any) -> Any:
        if (path := ALIASES.get(path, path)) not in POST_ROUTES:
            raise HttpError(404, f"url must be one of {', '.join(POST_ROUTES)}", "url")
        try:
            request = _BODIES[path].validate_python(body)
        except ValidationError as error:
            raise from_invalid_body(error, body) from None
        if getattr(request, "stream", False):
            raise HttpError(400, "a batch cannot stream", "stream")
        return request

    async def _answer(self, path: str, request: Any) -> Json:
        kind = POST_ROUTES[ALIASES.get(path, path)].handler
        try:
            service = self._models.resolve(request.model)
            response = await kind(service, request).work(_never_sent)
        except Exception as error:
            raise as_http_error(error, kind.prompt_field) from None
        assert response
        self._one_ended.set()
        reply: Json = json.loads(bytes(response.body))
        return reply

    async def _wait_for_room(self) -> None:
        """One at a time, since each try reads its files again."""
        async with self._turn:
            self._one_ended.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._one_ended.wait(), _LONGEST_WAIT_SECONDS)


async def _never_sent(message: Message) -> None:
    raise AssertionError("only a stream sends its own reply")
