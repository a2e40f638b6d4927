"""The tokenizer, the chat template and the generation defaults, as transformers resolves them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from tokenizers import Tokenizer, normalizers
from transformers import PreTrainedConfig

from aotpack.builder.errors import BuildError
from aotpack.builder.source.files import read_json
from aotpack.runtime.errors import RequestError
from aotpack.runtime.sampling_params import NEUTRAL, SamplingParams
from aotpack.runtime.text.chat_template import ChatTemplate

if TYPE_CHECKING:
    from aotpack.builder.source.checkpoint import Checkpoint

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")
_CONVERSATION = [
    {"role": "user", "content": "Hello!  What is 12 + 3?"},
    {"role": "assistant", "content": "15"},
    {"role": "user", "content": "Merci, très bien.\n谢谢"},
]


@dataclass(frozen=True)
class TextSettings:
    tokenizer: Tokenizer
    chat: dict[str, Any]
    end_token_ids: list[int]
    sampling_defaults: dict[str, float]


def read_text_settings(checkpoint: "Checkpoint") -> TextSettings:
    folder, source = checkpoint.files.folder, checkpoint.tokenizer
    tokenizer = Tokenizer.from_str(source.backend_tokenizer.to_str())
    # Left on, these would quietly cut or pad a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if checkpoint.pooling:
        if checkpoint.pooling.lower_case:
            after = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *after])
        return TextSettings(tokenizer, {"templates": {}, "special_tokens": {}}, [], {})

    # A vision model's processor may have a template of its own, and then goes by that.
    templates = read_json(folder / "chat_template.json").get("chat_template")
    if not templates or (folder / "chat_template.jinja").is_file():
        templates = source.chat_template or {}
    if not isinstance(templates, str | dict):
        raise BuildError(f"the chat template must be text, not {templates!r}")
    special_tokens = {k: v for k, v in source.special_tokens_map.items() if isinstance(v, str)}
    chat = {
        "templates": {"default": templates} if isinstance(templates, str) else templates,
        "special_tokens": special_tokens,
    }

    _check_template(chat, tokenizer, source)

    generation = read_json(folder / "generation_config.json")
    text_config = checkpoint.config.get_text_config()
    ends = generation.get("eos_token_id", getattr(text_config, "eos_token_id", None))
    ends = [*(ends if isinstance(ends, list) else [ends]), source.eos_token_id]
    if not all(isinstance(end, int | None) for end in ends):
        raise BuildError(f"eos_token_id must be a token id or a list of them, not {ends[:-1]}")
    end_ids = {end for end in ends if end is not None and 0 <= end < text_config.vocab_size}
    return TextSettings(tokenizer, chat, sorted(end_ids), _sampling_defaults(generation))


def load_tokenizer(folder: Path, config: PreTrainedConfig) -> Any:
    # With no files, transformers makes an empty tokenizer and says nothing.
    if not any((folder / name).is_file() for name in _TOKENIZER_FILES):
        raise BuildError("the checkpoint has no tokenizer.json")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
    except Exception as error:  # tokenizers raises a bare Exception
        raise BuildError(f"cannot load the checkpoint's tokenizer: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise BuildError(f"{type(tokenizer).__name__} cannot be written as a tokenizer.json")
    return tokenizer


def _check_template(chat: dict[str, Any], tokenizer: Tokenizer, source: Any) -> None:
    """Verification starts from token ids, so the way to them is held to transformers here."""
    if (template := chat["templates"].get("default")) is None:
        return
    try:
        ours = ChatTemplate(template, chat["special_tokens"])
    except RequestError as error:
        raise BuildError(str(error)) from None
    try:
        theirs = source.apply_chat_template(
            _CONVERSATION, chat_template=template, add_generation_prompt=True
        )
    except Exception:  # the template wants other messages than these
        return
    ids = tokenizer.encode(ours.render(_CONVERSATION, {}), add_special_tokens=False).ids
    if ids != theirs["input_ids"]:
        raise BuildError("the chat template or the tokenizer gives other ids than in transformers")


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    defaults = {key: generation[key] for key in NEUTRAL if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise BuildError(f"generation_config.json: {error}") from None
    return defaults
