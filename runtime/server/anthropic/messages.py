"""/v1/messages and /v1/messages/count_tokens."""

from contextlib import ExitStack

from starlette.responses import Response
from starlette.types import Send

from aotpack.runtime.server.anthropic.protocol import CountTokensRequest, MessagesRequest
from aotpack.runtime.server.anthropic.to_chat import to_chat
from aotpack.runtime.server.anthropic.writer import MessageWriter
from aotpack.runtime.server.handler import json_response
from aotpack.runtime.server.openai.chat import ChatHandler
from aotpack.runtime.server.openai.chat_prompt import chat_prompt
from aotpack.runtime.server.openai.protocol import ChatRequest
from aotpack.runtime.server.translation.chat_draft import ChatDraft
from aotpack.runtime.server.translation.handler import TranslatingHandler


class MessagesHandler(TranslatingHandler[MessagesRequest]):
    def translate(self) -> ChatDraft:
        draft = to_chat(self.request, self.frontend.prompts.traits.reasons)
        draft.set("max_tokens", self.request.max_tokens, "max_tokens")
        draft.set("stop", self.request.stop_sequences, "stop_sequences")
        return draft

    async def answer(self, chat: ChatRequest, draft: ChatDraft, send: Send) -> Response | None:
        writer = MessageWriter(draft, self.model_name, self.request.max_tokens)
        return await ChatHandler(self.service, chat).generate(writer, send)


class CountTokensHandler(TranslatingHandler[CountTokensRequest]):
    def translate(self) -> ChatDraft:
        return to_chat(self.request, self.frontend.prompts.traits.reasons)

    async def answer(self, chat: ChatRequest, draft: ChatDraft, send: Send) -> Response:
        tools = [] if chat.tool_choice == "none" else chat.tools
        with ExitStack() as held:
            prompt = await chat_prompt(self.service, chat, tools, held, must_fit=False)
        return json_response({"input_tokens": len(prompt.token_ids)})
