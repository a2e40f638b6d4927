"""Turns text, token ids or messages into a prompt that is safe to run."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

from tokenizers import Encoding, Tokenizer

from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.errors import OptionError, RequestError
from aotpack.runtime.inputs.messages import (
    MediaSource,
    Message,
    normalize,
    with_one_system_message,
    with_parts,
    with_videos_as_text,
)
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import MAX_TEMPLATE_CHARACTERS, EngineOptions
from aotpack.runtime.params.video import VIDEO_FLAGS

if TYPE_CHECKING:
    from aotpack.runtime.inputs.chat_template import ChatTemplate
    from aotpack.runtime.inputs.images.prompts import MediaPrompt
    from aotpack.runtime.inputs.images.settings import MediaSettings
    from aotpack.runtime.inputs.special_tokens import SpecialTokenSplitter
    from aotpack.runtime.inputs.template_traits import TemplateTraits

TOKENIZER = "tokenizer.json"
CHAT = "chat.json"
_PARALLELISM = "TOKENIZERS_PARALLELISM"  # the environment variable that the library reads
_LONG_TEXT = 20_000  # bytes, which take about a step to tokenize
_PROBE = "a plain string"


def is_list_like(given: object) -> bool:
    """Bytes would be taken for token ids and a dict for its keys, and a set has no order."""
    excluded = (str, bytes, bytearray, Mapping, Set)
    return isinstance(given, Iterable) and not isinstance(given, excluded)


def _checked_template(source: object) -> str:
    from aotpack.runtime.inputs.chat_template import syntax_error  # jinja2 is slow to import

    if not isinstance(source, str):
        raise OptionError(f"chat_template must be Jinja text, not {type(source).__name__}")
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise OptionError(f"chat_template may have at most {MAX_TEMPLATE_CHARACTERS} characters")
    if "{{" not in source and "{%" not in source:
        raise OptionError(
            f"chat_template must be Jinja text, and {source[:80]!r} has no Jinja in it"
        )
    if error := syntax_error(source):
        raise OptionError(f"chat_template is not valid Jinja: {error}")
    return source


class InputProcessor:
    def __init__(self, package: Package, options: EngineOptions) -> None:
        self._package = package
        self.vocab_size = package.manifest["model"]["vocab_size"]
        self.pooling = package.manifest["model"].get("pooling")
        self._chat = package.json(CHAT)
        if options.chat_template is not None:  # the package's response template is for its own
            templates = {"default": _checked_template(options.chat_template)}
            self._chat = {"templates": templates, "special_tokens": self._chat["special_tokens"]}
        self.can_chat = "default" in self._chat["templates"]
        self.chat_template: str = self._chat["templates"].get("default", "")
        self.takes_images = "vision" in package.manifest["model"]
        self.images: MediaSettings | None = None
        if self.takes_images:
            from aotpack.runtime.inputs.images import settings  # Pillow is slow to import

            self.images = settings.MediaSettings(package.manifest["model"], options)
        elif options.min_pixels or options.max_pixels:
            raise OptionError("--min-pixels and --max-pixels are for a model that takes images")
        self.placeholders = self.images.placeholders if self.images else {}  # by kind of file
        if any(options.video) and "video" not in self.placeholders:
            raise OptionError(f"{VIDEO_FLAGS} are for a model that takes video")
        self._splitter: SpecialTokenSplitter | None = None
        if options.split_special_tokens:
            from aotpack.runtime.inputs import special_tokens  # few callers need it

            self._splitter = special_tokens.SpecialTokenSplitter(
                self.tokenizer, self.chat_template, self.placeholders.values()
            )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """A large one takes a while to load, and rendering alone does not need it."""
        return Tokenizer.from_str(self._package.text(TOKENIZER))

    @cached_property
    def traits(self) -> "TemplateTraits":
        from aotpack.runtime.inputs.template_traits import TemplateTraits  # plain text needs none

        return TemplateTraits(
            self.chat_template,
            self.tokenizer,
            self._chat["special_tokens"],
            self._package.manifest["model"]["end_token_ids"],
            self._chat.get("response_template"),
        )

    def from_text(self, prompt: str | Iterable[int]) -> Prompt:
        """Text gets the tokenizer's start token, if it has one. Token ids are taken as they are."""
        ids = self.encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt
        return Prompt(self.checked_ids(ids, "prompt"))

    def from_messages(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        image_options: Mapping[str, Any] | None = None,
    ) -> Prompt:
        normalized, sources = normalize(messages, self.placeholders)
        return self.from_rendered(self.render(normalized, variables), sources, image_options)

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> str:
        if any(each["role"] == "developer" for each in messages) and not self._takes_developer:
            messages = [
                {**m, "role": "system"} if m["role"] == "developer" else m for m in messages
            ]
        has_later_system = any(message["role"] == "system" for message in messages[1:])
        if has_later_system and not self._takes_later_system:
            messages = with_one_system_message(messages)
        messages, variables = self._with_content_format(messages), variables or {}
        if self._splitter:
            messages, variables = self._splitter.escaped([messages, variables])
        if "video" in self.placeholders and not self._writes_videos:
            messages = [with_videos_as_text(m, self.placeholders["video"]) for m in messages]
        return self._template.render(messages, variables)

    def from_rendered(
        self, text: str, sources: Sequence[MediaSource], image_options: Mapping[str, Any] | None
    ) -> Prompt:
        begun = self.begin(text, sources, image_options)
        return begun if isinstance(begun, Prompt) else begun.build()

    def begin(
        self, text: str, sources: Sequence[MediaSource], image_options: Mapping[str, Any] | None
    ) -> "Prompt | MediaPrompt":
        """`text` has its start token already, and a placeholder for each source."""
        if self.images and sources:
            from aotpack.runtime.inputs.images.prompts import MediaPrompt

            options, encode = image_options or {}, self._rendered_ids
            return MediaPrompt(self.images, text, sources, options, encode, self._between_images)
        if self.images:
            # They are checked even with no image.
            self.images.with_choices(
                self.images.options, image_options or {}, "mm_processor_kwargs"
            )
        elif image_options:
            raise RequestError("this model takes no images", "mm_processor_kwargs")
        return Prompt(self._rendered_ids(text))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self.encodings([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_rendered(self, text: str) -> list[int]:
        """For what `render` gave."""
        return self.encode(self.keeping_special_tokens(text), add_special_tokens=False)

    def keeping_special_tokens(self, text: str) -> str:
        """For the model's own text, whose special tokens hold even where a user's are split."""
        return self._splitter.with_aliases(text) if self._splitter else text

    @cached_property
    def framing_ids(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before any text, and after it."""
        (encoding,) = self.encodings(["a"], add_special_tokens=True)
        own = [place for place, text in enumerate(encoding.sequence_ids) if text is not None]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else ([], [])

    def encodings(
        self, texts: Sequence[str | tuple[str, str]], *, add_special_tokens: bool
    ) -> list[Encoding]:
        pairs = [(text, None) if isinstance(text, str) else text for text in texts]
        try:
            size = sum(len(part.encode()) for pair in pairs for part in pair if part)
        except UnicodeEncodeError:
            raise RequestError("the prompt is not valid Unicode text", "prompt") from None
        tokenizer = self._splitter.tokenizer if self._splitter else self.tokenizer
        special = add_special_tokens
        if size < _LONG_TEXT or _PARALLELISM not in os.environ:
            return [tokenizer.encode(a, b, add_special_tokens=special) for a, b in pairs]
        # This form releases the GIL. But it starts a pool of threads that nothing can end, unless
        # that variable forbids it, so it is used only if the app has set it.
        return list(tokenizer.encode_batch_fast(list(texts), add_special_tokens=special))

    def checked_ids(self, ids: Iterable[Any], field: str) -> list[int]:
        if not is_list_like(ids):
            message = f"{field} must be text or a list of token ids, not {type(ids).__name__}"
            raise RequestError(message, field)
        ids = list(ids)
        for token in ids:
            is_integer = type(token) is int or (
                isinstance(token, Integral) and not isinstance(token, bool)
            )
            if not is_integer or not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"{field} holds {token!r}, and token ids run from 0 to {self.vocab_size - 1}",
                    field,
                )
        return [int(token) for token in ids]

    def _rendered_ids(self, text: str) -> list[int]:
        return self.checked_ids(self.encode_rendered(text), "messages")

    def _with_content_format(self, messages: Sequence[Message]) -> Sequence[Message]:
        needs_parts = self.takes_images and self._needs_parts
        return [with_parts(message) for message in messages] if needs_parts else messages

    @cached_property
    def _template(self) -> "ChatTemplate":
        from aotpack.runtime.inputs.chat_template import ChatTemplate  # jinja2 is slow to import

        if not self.can_chat:
            raise RequestError("this model has no chat template; give it plain text", "messages")
        return ChatTemplate(self.chat_template, self._chat["special_tokens"])

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision templates loop over the content, and so quietly drop a plain string."""
        return not self._template.shows([{"role": "user", "content": _PROBE}], _PROBE)

    @cached_property
    def _writes_videos(self) -> bool:
        """SmolVLM2's template does not, and its processor brings another."""
        turn = {"role": "user", "content": [{"type": "video"}]}
        return self._template.shows([turn], self.placeholders["video"])

    @cached_property
    def _between_images(self) -> str:
        """What the template writes between two images, and so what goes between two pages."""
        parts = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": _PROBE}]
        try:
            text = self.render([{"role": "user", "content": parts}])
        except RequestError:  # it has no template, or one that wants other messages
            return ""
        return "".join(text.split(self.placeholders["image"])[1:2])

    @cached_property
    def _takes_later_system(self) -> bool:
        """Some templates refuse a system message that is not the first, and some drop it."""
        return self._shows_probe(("system", "a"), ("system", _PROBE), ("user", "b"))

    @cached_property
    def _takes_developer(self) -> bool:
        return self._shows_probe(("developer", _PROBE), ("user", "b"))

    def _shows_probe(self, *turns: tuple[str, str]) -> bool:
        messages = [{"role": role, "content": text} for role, text in turns]
        return self._template.shows(self._with_content_format(messages), _PROBE)
