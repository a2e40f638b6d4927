"""/tokenizer_info, which lm-evaluation-harness reads so as to need no tokenizer of its own."""

from typing import Any

from fastapi import APIRouter

from aotpack.runtime.inputs.prompts import CHAT
from aotpack.runtime.server.models import Models


def add_tokenizer_info_route(router: APIRouter, models: Models) -> None:
    @router.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> dict[str, Any]:
        service = models.resolve(model)
        return {
            **service.package.json(CHAT)["special_tokens"],
            "tokenizer_class": "TokenizersBackend",  # transformers' name for tokenizer.json alone
            "chat_template": service.frontend.prompts.chat_template or None,
            "model_max_length": service.frontend.engine.max_model_len,
        }
