"""Pools inputs that pass through the chat template, under the budget for images."""

from contextlib import ExitStack
from typing import Any

from aotpack.runtime.engine.pooling import Pooling
from aotpack.runtime.engine.request import Prompt, Request
from aotpack.runtime.inputs.pooling_chats import Chat
from aotpack.runtime.server.engine_client import EngineClient
from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.openai.chat_prompt import chat_prompt
from aotpack.runtime.server.openai.protocol import Conversation, Message
from aotpack.runtime.server.request_tracker import PoolingTracker
from aotpack.runtime.server.service import Service

_IMAGE_INPUTS_AT_ONCE = 4  # enough to keep the tower busy, and the budget stays open to others


class ChatPoolingTracker(PoolingTracker):
    """Each input enters the engine once it is prepared, and frees its pixels when it comes out.
    So a request may have more images than the budget holds."""

    def __init__(self, client: EngineClient, size: int, field: str) -> None:
        super().__init__(client, size, field)
        self._field = field
        self.poolings: list[Pooling] = []
        self._requests = self.poolings
        self._running: set[Request] = set()
        self._pixels: dict[Request, ExitStack] = {}
        self._preparing_pixels = ExitStack()

    async def prompt_of(self, service: Service, chat: Chat, must_fit: bool) -> Prompt:
        while True:
            while len(self._pixels) >= _IMAGE_INPUTS_AT_ONCE:
                await self._next_output()
            self._preparing_pixels = self.held.enter_context(ExitStack())
            held_own = bool(self._pixels)
            try:
                conversation = _conversation(chat)
                return await chat_prompt(
                    service, conversation, (), self._preparing_pixels, must_fit
                )
            except HttpError as error:
                if error.status_code != 429 or not held_own:
                    error.field = error.field and self._field
                    raise
            self._preparing_pixels.close()
            while self._pixels:  # which may be all that fills the budget
                await self._next_output()

    async def add(self, pooling: Pooling) -> None:
        """It takes over the pixels of the last `prompt_of`."""
        while len(self._running) >= self._room:
            await self._next_output()
        if self._error:
            raise self._error
        if pooling.prompt.images:
            self._pixels[pooling] = self._preparing_pixels
        self._running.add(pooling)
        self.poolings.append(pooling)
        self._submit(1)

    async def wait(self) -> None:
        while self._running:
            await self._next_output()
        if self._error:
            raise self._error

    async def _next_output(self) -> None:
        if not self._error:
            self._updated.clear()
            await self._updated.wait()
        if self._error:
            raise self._error

    def _on_output(self, request: Request, output: Any, when: float) -> None:
        self._running.remove(request)
        if pixels := self._pixels.pop(request, None):
            pixels.close()
        self._finish(request, "stop", when, when)
        self._updated.set()


def _conversation(chat: Chat) -> Conversation:
    """Unchecked, since a pair's roles are not a chat's, and the request's body has been checked."""
    make = Message.model_validate if chat.is_as_given else lambda x: Message.model_construct(**x)
    return Conversation.model_construct(
        messages=list(map(make, chat.messages)),
        chat_template_kwargs=dict(chat.variables),
        mm_processor_kwargs=chat.image_options,
    )
