"""/v1/chat/completions."""

import secrets
from collections.abc import Iterator
from dataclasses import replace

from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.errors import RequestError
from aotpack.runtime.outputs.message_parser import MessageParser
from aotpack.runtime.outputs.results import CompletionOutput
from aotpack.runtime.outputs.tags import ReasoningState
from aotpack.runtime.outputs.tool_parser import DeltaToolCall
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.server.handler import Json
from aotpack.runtime.server.openai.chat_prompt import chat_prompt
from aotpack.runtime.server.openai.generation import GenerationHandler
from aotpack.runtime.server.openai.logprobs import chat_logprobs
from aotpack.runtime.server.openai.protocol import ChatRequest
from aotpack.runtime.server.openai.structured_outputs import ToolPlan
from aotpack.runtime.server.request_tracker import Choice, GenerationTracker
from aotpack.runtime.server.service import Service


class ChatHandler(GenerationHandler[ChatRequest]):
    prompt_field = "messages"
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest) -> None:
        super().__init__(service, request)
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        self._plan: ToolPlan  # made off the event loop, as it may be large
        self._reasoning: ReasoningState = "over"
        self._parsers: dict[int, MessageParser] = {}

    async def prepare(self, tracker: GenerationTracker) -> list[Generation]:
        service, request, traits = self.service, self.request, self.service.traits
        params, self._plan = await service.run_in_thread(self._settings)
        compiled = await service.grammar(self._plan.grammar)
        prompt = await chat_prompt(service, request, self._plan.tools, tracker.held)

        def make() -> list[Generation]:
            self._reasoning = traits.reasoning_after(prompt.token_ids, request.continued_text)
            if grammar := compiled:
                thinking = traits.thinking(self._reasoning, may_call=bool(self._plan.tools))
                grammar = replace(grammar, thinking=thinking)
                if not thinking:  # the grammar applies from the first token, so all is answer
                    self._reasoning = "over"
            scheduled, listener = request.with_scheduling(prompt), tracker.listener
            return self.frontend.generations(scheduled, params, listener, grammar=grammar)

        return await service.run_in_thread(make)

    def whole(self, choice: Choice, output: CompletionOutput) -> Json:
        message: Json = {"role": "assistant", "content": None} | self._message(choice, output)
        for call in message.get("tool_calls", ()):
            del call["index"]
        if "tool_calls" not in message:
            message["content"] = message["content"] or ""
        return self._entry(choice, output) | {"message": message}

    def deltas(self, choice: Choice, output: CompletionOutput) -> Iterator[Json]:
        if choice.index not in self._parsers:
            opening = {"role": "assistant", "content": ""}
            yield {"index": choice.index, "delta": opening, "logprobs": None, "finish_reason": None}
        delta = self._message(choice, output)
        if delta or output.finish_reason or output.logprobs or self.request.return_token_ids:
            yield self._entry(choice, output) | {"delta": delta}

    def extras(self, choice: Choice) -> Json:
        ids = choice.generation.prompt.token_ids
        return {"prompt_token_ids": ids} if self.request.return_token_ids else {}

    def _settings(self) -> tuple[SamplingParams, ToolPlan]:
        request, traits = self.request, self.service.traits
        logprobs = request.top_logprobs if request.logprobs else None
        params = request.to_sampling_params(traits.has_special_tags, logprobs=logprobs)
        return params, ToolPlan(request, traits)

    def _message(self, choice: Choice, output: CompletionOutput) -> Json:
        """The fields of the message to which `output` adds something."""
        if choice.index not in self._parsers:
            self._parsers[choice.index] = self._plan.parser(self._reasoning)
        final = output.finish_reason is not None
        reasoning, content, pieces = self._parsers[choice.index].push(output.text, final)

        message: Json = {"content": content} if content else {}
        if reasoning and self.request.include_reasoning:
            # vLLM's present name, and the one that many clients still read.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if pieces:
            message["tool_calls"] = [_call(piece) for piece in pieces]
        return message

    def _entry(self, choice: Choice, output: CompletionOutput) -> Json:
        request, parser = self.request, self._parsers[choice.index]
        entry: Json = {"index": choice.index, "logprobs": None, "finish_reason": None}
        if request.logprobs:
            as_ids = request.return_tokens_as_token_ids
            entry["logprobs"] = chat_logprobs(self.service.token_names, output, as_ids)
        if output.finish_reason:
            has_called = output.finish_reason == "stop" and parser.has_called
            entry["finish_reason"] = "tool_calls" if has_called else output.finish_reason
            entry["stop_reason"] = output.stop_reason
        if request.return_token_ids:
            entry["token_ids"] = output.token_ids
        return entry


def _call(piece: DeltaToolCall) -> Json:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {
        "index": piece.index,
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": piece.name, "arguments": piece.arguments},
    }
