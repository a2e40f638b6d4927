"""/v1/chat/completions."""

from collections.abc import Iterator

from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.request import Listener
from aotpack.runtime.outputs import CompletionOutput
from aotpack.runtime.server.jobs import Choice
from aotpack.runtime.server.logprobs import chat_logprobs
from aotpack.runtime.server.protocol import ChatRequest
from aotpack.runtime.server.reply import Json, Reply


class ChatReply(Reply[ChatRequest]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    async def prepare(self, listener: Listener) -> list[Generation]:
        return await self.service.off_loop(self._generations, listener)

    def whole(self, choice: Choice, output: CompletionOutput) -> Json:
        message = {"role": "assistant", "content": output.text}
        return self._entry(choice, output) | {"message": message}

    def deltas(self, choice: Choice, output: CompletionOutput) -> Iterator[Json]:
        yield self._entry(choice, output) | {"delta": {"role": "assistant", "content": output.text}}

    def _entry(self, choice: Choice, output: CompletionOutput) -> Json:
        names = self.service.token_names
        logprobs = chat_logprobs(names, output, False) if self.request.logprobs else None
        return {"index": choice.index, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def _generations(self, listener: Listener) -> list[Generation]:
        request, frontend = self.request, self.service.frontend
        params = self.sampling_params(
            max_tokens=request.max_completion_tokens or request.max_tokens,
            logprobs=request.top_logprobs if request.logprobs else None,
        )
        messages = [message.model_dump(exclude_none=True) for message in request.messages]
        prompt = frontend.prompts.from_messages(
            messages, request.chat_template_kwargs, request.mm_processor_kwargs
        )
        return frontend.generations(self.placed(prompt), params, listener, stream=True)
