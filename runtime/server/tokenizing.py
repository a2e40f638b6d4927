"""/tokenize and /detokenize, in vLLM's form."""

from typing import Any

from aotpack.runtime.errors import RequestError
from aotpack.runtime.server.conversation import chat_prompt
from aotpack.runtime.server.protocol import DetokenizeRequest, TokenizeChat, TokenizeText
from aotpack.runtime.server.service import Service


def tokenize(service: Service, request: TokenizeText | TokenizeChat) -> dict[str, Any]:
    service.check_model(request.model)
    prompts = service.frontend.prompts
    if isinstance(request, TokenizeChat):
        ids = chat_prompt(service, request, request.tools).token_ids
    else:
        service.check_text_length(len(request.prompt), "prompt")
        ids = prompts.encode(request.prompt, add_special_tokens=request.add_special_tokens)
    pieces = list(map(prompts.tokenizer.id_to_token, ids)) if request.return_token_strs else None
    return {
        "count": len(ids),
        "max_model_len": service.frontend.engine.max_model_len,
        "tokens": ids,
        "token_strs": pieces,
    }


def detokenize(service: Service, request: DetokenizeRequest) -> dict[str, Any]:
    service.check_model(request.model)
    if len(request.tokens) > service.max_characters:
        raise RequestError(f"tokens may hold at most {service.max_characters} ids", "tokens")
    prompts = service.frontend.prompts
    ids = prompts.checked_ids(request.tokens, "tokens")
    return {"prompt": prompts.tokenizer.decode(ids, skip_special_tokens=False)}
