"""GET and DELETE of a stored response."""

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.handler import json_response
from aotpack.runtime.server.responses.conversation import not_stored
from aotpack.runtime.server.responses.store import ResponseStore


def add_stored_response_routes(router: APIRouter, store: ResponseStore) -> None:
    @router.get("/v1/responses/{response_id}")
    async def retrieve_response(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            message = "stream is not supported for a stored response"
            raise HttpError(400, message, "stream", "unsupported_parameter")
        if not (stored := store.get(response_id)):
            raise not_stored("response", response_id)
        return Response(stored.body, media_type="application/json")

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        if not store.remove(response_id):
            raise not_stored("response", response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})
