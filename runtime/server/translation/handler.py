"""The base of a route that is a chat in other words."""

from abc import abstractmethod
from typing import TypeVar

from starlette.responses import Response
from starlette.types import Send

from aotpack.runtime.errors import RequestError
from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.handler import Handler
from aotpack.runtime.server.openai.protocol import ChatRequest
from aotpack.runtime.server.translation.chat_draft import ChatDraft
from aotpack.runtime.server.translation.protocol import TranslatedRequest

RequestBody = TypeVar("RequestBody", bound=TranslatedRequest)


class TranslatingHandler(Handler[RequestBody]):
    task = "generate"

    @abstractmethod
    def translate(self) -> ChatDraft:
        """It runs off the event loop, as the request may be large."""

    @abstractmethod
    async def answer(self, chat: ChatRequest, draft: ChatDraft, send: Send) -> Response | None:
        """What to send, unless it has been sent."""

    async def work(self, send: Send) -> Response | None:
        draft = await self.service.run_in_thread(self.translate)
        try:
            return await self.answer(await self.service.run_in_thread(draft.request), draft, send)
        except (HttpError, RequestError) as error:
            raise draft.reworded(error) from None
