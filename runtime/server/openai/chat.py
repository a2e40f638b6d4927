"""/v1/chat/completions."""

from collections.abc import Callable, Iterator

from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.chat_plan import ChatPlan, Reader, new_call_id
from aotpack.runtime.outputs.call_reader import DeltaToolCall
from aotpack.runtime.outputs.results import CompletionOutput
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.server.handler import Json
from aotpack.runtime.server.openai.chat_prompt import chat_prompt
from aotpack.runtime.server.openai.generation import GenerationHandler
from aotpack.runtime.server.openai.logprobs import chat_logprobs, prompt_logprobs
from aotpack.runtime.server.openai.protocol import ChatRequest
from aotpack.runtime.server.openai.structured_outputs import answer_grammar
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
        self._new_reader: Callable[[], Reader]
        self._readers: dict[int, Reader] = {}
        self._have_called: set[int] = set()

    async def prepare(self, tracker: GenerationTracker) -> list[Generation]:
        service, request = self.service, self.request
        params, plan = await service.run_in_thread(self._settings)  # a plan may be large
        compiled = await service.grammar(plan.grammar)
        names = {tool["function"]["name"] for tool in plan.tools}
        tools = [tool for tool in request.tools if tool.function.name in names]
        prompt = await chat_prompt(service, request, tools, tracker.held)

        def make() -> list[Generation]:
            grammar, self._new_reader = plan.start(prompt.token_ids, compiled)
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
        if choice.index not in self._readers:
            opening = {"role": "assistant", "content": ""}
            yield {"index": choice.index, "delta": opening, "logprobs": None, "finish_reason": None}
        delta = self._message(choice, output)
        if delta or output.finish_reason or output.logprobs or self.request.return_token_ids:
            yield self._entry(choice, output) | {"delta": delta}

    def extras(self, choice: Choice) -> Json:
        generation, alternatives = choice.generation, self.request.prompt_logprobs
        extras: Json = {}
        if self.request.return_token_ids:
            extras["prompt_token_ids"] = generation.prompt.token_ids
        if alternatives is not None:
            names = self.service.token_names
            extras["prompt_logprobs"] = prompt_logprobs(names, generation, alternatives)
        return extras

    def _settings(self) -> tuple[SamplingParams, ChatPlan]:
        request, choice = self.request, self.request.tool_choice
        logprobs = request.top_logprobs if request.logprobs else None
        params = request.to_sampling_params(logprobs=logprobs)
        plan = ChatPlan(
            self.frontend.prompts.traits,
            [tool.model_dump(exclude_none=True) for tool in request.tools],
            choice if isinstance(choice, str) else choice.model_dump(),
            request.parallel_tool_calls,
            answer_grammar(request),
            begun=request.continued_text,
            skip_special_tokens=params.skip_special_tokens,
        )
        return plan.for_engine(params), plan

    def _message(self, choice: Choice, output: CompletionOutput) -> Json:
        """The fields of the message to which `output` adds something."""
        if choice.index not in self._readers:
            self._readers[choice.index] = self._new_reader()
        reasoning, content, pieces = self._readers[choice.index](output)

        message: Json = {"content": content} if content else {}
        if reasoning and self.request.include_reasoning:
            # vLLM's present name, and the one that many clients still read.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if pieces:
            self._have_called.add(choice.index)
            message["tool_calls"] = [_call(piece) for piece in pieces]
        return message

    def _entry(self, choice: Choice, output: CompletionOutput) -> Json:
        request = self.request
        entry: Json = {"index": choice.index, "logprobs": None, "finish_reason": None}
        if request.logprobs:
            as_ids = request.return_tokens_as_token_ids
            entry["logprobs"] = chat_logprobs(self.service.token_names, output, as_ids)
        if output.finish_reason:
            has_called = output.finish_reason == "stop" and choice.index in self._have_called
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
        "id": new_call_id(),
        "type": "function",
        "function": {"name": piece.name, "arguments": piece.arguments},
    }
