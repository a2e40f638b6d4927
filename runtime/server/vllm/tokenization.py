"""/tokenize and /detokenize, in vLLM's form."""

from contextlib import ExitStack

from starlette.responses import Response
from starlette.types import Send

from aotpack.runtime.errors import RequestError
from aotpack.runtime.server.handler import Handler, json_response
from aotpack.runtime.server.openai.chat_prompt import chat_prompt
from aotpack.runtime.server.vllm.protocol import DetokenizeRequest, TokenizeChat, TokenizeText


class TokenizeHandler(Handler[TokenizeText | TokenizeChat]):
    async def work(self, send: Send) -> Response:
        service, request = self.service, self.request
        if isinstance(request, TokenizeChat):
            with ExitStack() as held:
                prompt = await chat_prompt(service, request, request.tools, held, must_fit=False)
            ids = prompt.token_ids
        else:
            ids = await service.run_in_thread(self._encode, request)
        return await service.run_in_thread(self._render, ids)

    def _encode(self, request: TokenizeText) -> list[int]:
        self.service.text_limits.check_characters(len(request.prompt), "prompt")
        prompts = self.frontend.prompts
        return prompts.encode(request.prompt, add_special_tokens=request.add_special_tokens)

    def _render(self, ids: list[int]) -> Response:
        frontend, pieces = self.frontend, None
        if self.request.return_token_strs:
            pieces = [frontend.prompts.tokenizer.id_to_token(id_) for id_ in ids]
        sizes = {"count": len(ids), "max_model_len": frontend.engine.max_model_len}
        return json_response(sizes | {"tokens": ids, "token_strs": pieces})


class DetokenizeHandler(Handler[DetokenizeRequest]):
    async def work(self, send: Send) -> Response:
        return await self.service.run_in_thread(self._decode)

    def _decode(self) -> Response:
        if len(self.request.tokens) > (limit := self.service.text_limits.max_characters):
            raise RequestError(f"tokens may hold at most {limit} ids", "tokens")
        prompts = self.frontend.prompts
        ids = prompts.checked_ids(self.request.tokens, "tokens")
        return json_response({"prompt": prompts.tokenizer.decode(ids, skip_special_tokens=False)})
