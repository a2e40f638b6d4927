"""POST /v1/responses."""

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aotpack.runtime.server.handler import Json, encode_json
from aotpack.runtime.server.middleware import count_as_body
from aotpack.runtime.server.openai.chat import ChatHandler
from aotpack.runtime.server.openai.protocol import ChatRequest
from aotpack.runtime.server.responses.conversation import Conversation
from aotpack.runtime.server.responses.protocol import ResponsesRequest
from aotpack.runtime.server.responses.store import ResponseStore, StoredResponse
from aotpack.runtime.server.responses.to_chat import to_chat
from aotpack.runtime.server.responses.writer import ResponseWriter
from aotpack.runtime.server.service import Service
from aotpack.runtime.server.translation.chat_draft import ChatDraft
from aotpack.runtime.server.translation.handler import TranslatingHandler


class ResponsesHandler(TranslatingHandler[ResponsesRequest]):
    def __init__(self, service: Service, request: ResponsesRequest) -> None:
        super().__init__(service, request)
        self._store = ResponseStore(max_bytes=0)  # a batch has no server, and so stores nothing
        self._scope: Scope = {}
        self._conversation: Conversation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._store, self._scope = scope["app"].state.response_store, scope
        await super().__call__(scope, receive, send)

    async def work(self, send: Send) -> Response | None:
        conversation = await self.service.run_in_thread(Conversation, self.request, self._store)
        if conversation.recalled_bytes:  # or a small request could take the memory of a large one
            count_as_body(
                self._scope, conversation.recalled_bytes, "the stored items that it names"
            )
        self._conversation = conversation
        return await super().work(send)

    def translate(self) -> ChatDraft:
        return to_chat(self.request, self._conversation.items())

    async def answer(self, chat: ChatRequest, draft: ChatDraft, send: Send) -> Response | None:
        writer = await self.service.run_in_thread(
            ResponseWriter, draft, self.service, self.request, self.model_name, self._keep
        )
        return await ChatHandler(self.service, chat).generate(writer, send)

    def _keep(self, response: Json) -> bool:
        if not self.request.store:
            return False
        output = {
            item["id"]: encode_json(item).encode()
            for item in response["output"]
            # Half of a call was never run.
            if (item["type"], item["status"]) != ("function_call", "incomplete")
        }
        conversation = (*self._conversation.encoded(), *output.values())
        stored = StoredResponse(encode_json(response).encode(), conversation, output)
        return self._store.add(response["id"], stored)
