"""The tokenizer, the chat template and the generation defaults, as transformers resolves them."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, normalizers

from aotpack.builder.source.chat import read_chat
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.generation import GenerationSettings
from aotpack.builder.source.pooling_chat import read_pooling_chat
from aotpack.builder.source.tokenizer import refuse_lost_settings
from aotpack.runtime.package.manifest import PoolingChat


@dataclass(frozen=True)
class TextSettings:
    tokenizer: Tokenizer
    chat: dict[str, Any]
    end_token_ids: list[int]
    sampling_defaults: dict[str, float]
    pooling_chat: PoolingChat | None = None


def read_text_settings(checkpoint: Checkpoint) -> TextSettings:
    source = checkpoint.tokenizer
    # What a template gives is cut by a rule of the runtime's, and never by the tokenizer's.
    tokenizer_truncates = not (checkpoint.pooling and checkpoint.pooling.chat)
    refuse_lost_settings(source, not checkpoint.pooling, tokenizer_truncates)
    tokenizer = Tokenizer.from_str(source.backend_tokenizer.to_str())
    # Left on, these would quietly cut or pad a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if checkpoint.pooling:
        if checkpoint.pooling.lower_case:
            after = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *after])
        if checkpoint.pooling.chat or checkpoint.vision:
            chat, spec = read_pooling_chat(checkpoint)
            return TextSettings(tokenizer, chat, [], {}, spec)
        return TextSettings(tokenizer, {"templates": {}, "special_tokens": {}}, [], {})

    generation = GenerationSettings(checkpoint.files.folder)
    return TextSettings(
        tokenizer,
        read_chat(checkpoint, tokenizer),
        generation.end_token_ids(checkpoint.config.get_text_config(), source),
        generation.sampling_defaults(),
    )
