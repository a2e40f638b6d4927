"""Authentication and limits on the body, checked before any work is done for a request."""

import asyncio
import hmac
from collections.abc import Callable, Collection, Coroutine
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aotpack.runtime.server.errors import HttpError, as_http_error
from aotpack.runtime.server.json_limits import parse_json
from aotpack.runtime.server.models import Models
from aotpack.runtime.sizes import format_size

MAX_FULL_BODIES = 16  # open requests may hold this many times --max-body-size between them
SMALL_BODY = 64 << 10  # which is never refused for the sake of others
# A body must bring this much in this time, so that one that drips counts as stalled too.
BODY_PROGRESS, BODY_PROGRESS_SECONDS = 16 << 10, 20
_SHARE = "aotpack.body_share"  # a key of the request's scope


class AuthMiddleware:
    """Asks for a key on every path but those listed, so that a new route starts out closed."""

    def __init__(self, app: ASGIApp, keys: Collection[str], open_paths: Collection[str]) -> None:
        self._app = app
        self._keys = [key.encode(errors="surrogateescape") for key in keys]
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self._open_paths or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            ways = "`Authorization: Bearer KEY` or `x-api-key: KEY`"
            error = HttpError(
                401, f"the API key is missing or wrong; send {ways}", code="invalid_api_key"
            )
            await error.response(scope)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        given = [each.strip().encode("latin-1") for each in offered]
        return any(hmac.compare_digest(each, key) for each in given for key in self._keys)


class BodyBudget:
    """Bounds the memory in bodies, since each is kept until its request ends."""

    def __init__(self, app: ASGIApp, max_body_size: int) -> None:
        self._app = app
        self.left = MAX_FULL_BODIES * max_body_size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SHARE] = share = _Share(self)

        async def counted() -> Message:
            message = await receive()
            share.take(len(message.get("body", b"")))
            return message

        try:
            await self._app(scope, counted, send)
        finally:
            self.left += share.taken


class _Share:
    """One request's part of the budget."""

    def __init__(self, budget: BodyBudget) -> None:
        self.taken = 0
        self._budget = budget

    def take(self, size: int) -> None:
        self.taken += size
        self._budget.left -= size
        if size and self.taken > SMALL_BODY and self._budget.left < 0:
            raise HttpError(429, "too many large requests are open; try again")


def count_as_body(scope: Scope, size: int, what: str) -> None:
    """Holds what a request brings in from elsewhere to the limits of its body."""
    share: _Share = scope[_SHARE]
    if share.taken + size > (limit := scope["app"].state.max_body_size):
        raise HttpError(413, f"with {what}, the request is over {limit} bytes (--max-body-size)")
    share.take(size)


class GuardedRoute(APIRoute):
    """Bounds the body before it is parsed, and gives every failure its dialect's shape."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            try:
                return await handler(_BoundedRequest(request, self._validated))
            except Exception as error:
                return as_http_error(error).response(request.scope)

        return guarded

    def _validated(self, text: bytes) -> Any:
        assert self.body_field
        given = parse_json(text)
        body, problems = self.body_field.validate(given, loc=("body",))
        if problems:
            raise as_http_error(RequestValidationError(problems, body=given))
        return body


class _BoundedRequest(Request):
    def __init__(self, request: Request, validated: Callable[[bytes], Any]) -> None:
        super().__init__(request.scope, request.receive)
        self._validated = validated
        self._received: bytes | None = None

    async def body(self) -> bytes:
        if self._received is None:
            self._received = await self._receive_body()
        return self._received

    async def json(self) -> Any:
        """Validated already, since FastAPI would do that on the event loop."""
        if len(text := await self.body()) <= SMALL_BODY:
            return self._validated(text)
        models: Models = self.app.state.models
        return await models.resources.run_in_thread(self._validated, text, pool="body")

    async def _receive_body(self) -> bytes:
        # A page on another site can post any other type without the browser asking us first.
        media_type = self.headers.get("content-type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise HttpError(415, "send the body with `Content-Type: application/json`")
        self._check_size(int(self.headers.get("content-length", 0)))
        pieces, size, at_last_progress, loop = [], 0, 0, asyncio.get_running_loop()
        try:
            async with asyncio.timeout(BODY_PROGRESS_SECONDS) as timeout:
                async for piece in self.stream():
                    pieces.append(piece)
                    self._check_size(size := size + len(piece))
                    if size - at_last_progress >= BODY_PROGRESS:
                        at_last_progress = size
                        timeout.reschedule(loop.time() + BODY_PROGRESS_SECONDS)
        except TimeoutError:
            pace = f"{format_size(BODY_PROGRESS)} in {BODY_PROGRESS_SECONDS} seconds"
            raise HttpError(408, f"the request body stopped coming: under {pace}") from None
        return b"".join(pieces)

    def _check_size(self, size: int) -> None:
        if size > (limit := self.app.state.max_body_size):
            raise HttpError(413, f"the request body is over {limit} bytes (--max-body-size)")
