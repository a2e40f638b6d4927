"""Brings messages in OpenAI's forms into the form that chat templates expect."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from aotpack.runtime.errors import RequestError

Message = Mapping[str, Any]

# The types of part that hold text, each with the key that holds it.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA_KINDS = dict.fromkeys(("image_url", "image", "image_pil"), "image")
_MEDIA_KINDS |= dict.fromkeys(("video_url", "video"), "video")
_NOT_OPTIONS = {"type", "url", "detail", "uuid", "cache_control", *_MEDIA_KINDS}
_REBUILD = "If its family takes video, build the package again."


class MediaSource(NamedTuple):
    value: Any  # a URL, bytes, a path or a Pillow image
    where: str  # the field that it came from
    kind: str = "image"  # or "video"
    options: tuple[tuple[str, Any], ...] = ()


def normalize(
    messages: Sequence[Message], kinds: Collection[str] = ()
) -> tuple[list[dict[str, Any]], list[MediaSource]]:
    """The messages for the template, and their files in order. `kinds` are those that it takes."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message", "messages")
    normalized, sources = [], list[MediaSource]()
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f"{where} must be an object with a role", where)
        # Templates test whether a key is there, and clients send null for those they don't use.
        result = {key: value for key, value in message.items() if value is not None}
        if "content" not in result and message["role"] not in ("assistant", "tool"):
            raise RequestError(f"{where} has no content", f"{where}.content")
        content = result.get("content", "")
        if not content and isinstance(result.get("refusal"), str):
            content = result["refusal"]
        result["content"] = _content(content, f"{where}.content", kinds, sources)
        normalized.append(result)
    return normalized, sources


def text_of(part: Mapping[str, Any]) -> str:
    """The text of a content part that is not validated yet. An image has none."""
    return str(part.get(_TEXT_KEYS.get(str(part.get("type")), "text"), ""))


def with_parts(message: Message) -> Message:
    is_plain = isinstance(content := message["content"], str)
    return {**message, "content": [{"type": "text", "text": content}]} if is_plain else message


def with_videos_as_text(message: Message, placeholder: str) -> Message:
    if not isinstance(parts := message["content"], list):
        return message
    text = {"type": "text", "text": placeholder}
    return {**message, "content": [text if part["type"] == "video" else part for part in parts]}


def with_one_system_message(messages: Sequence[Message]) -> Sequence[Message]:
    """Joins the system messages at the start. Those with images stay, to keep the images' order."""
    system = [message for message in messages if message["role"] == "system"]
    parts = [part for message in system for part in with_parts(message)["content"]]
    if not parts or not all("text" in part for part in parts):
        return messages
    first = {**system[0], "content": "\n\n".join(part["text"] for part in parts)}
    return [first, *(message for message in messages if message["role"] != "system")]


def _content(content: Any, where: str, kinds: Collection[str], sources: list[MediaSource]) -> Any:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string or a list of parts", where)
    parts = [_part(part, f"{where}[{index}]", kinds, sources) for index, part in enumerate(content)]
    if not kinds or not parts:  # only a vision model's template knows parts
        return "\n".join(part["text"] for part in parts)
    return parts


def _part(
    part: Any, where: str, kinds: Collection[str], sources: list[MediaSource]
) -> dict[str, str]:
    name = part.get("type") if isinstance(part, Mapping) else None
    if key := _TEXT_KEYS.get(str(name)):
        if not isinstance(part.get(key), str):
            raise RequestError(f"{where}.{key} must be a string", f"{where}.{key}")
        return {"type": "text", "text": part[key]}
    kind = _MEDIA_KINDS.get(str(name), "")
    if kind not in kinds:
        takes = " and ".join(["text", *(f"{each}_url" for each in kinds)])
        takes = takes if kinds else "only text, and no images"
        advice = f". {_REBUILD}" if kinds and kind else ""
        raise RequestError(
            f"{where} has type {name!r}, and this model takes {takes}{advice}", where
        )
    value = part.get(name, part.get("url"))
    fields = {**part, **value} if isinstance(value, Mapping) else {**part, "url": value}
    # Any other key of a video's, such as a start time, must be followed or refused.
    keys = fields.keys() - _NOT_OPTIONS if kind == "video" else fields.keys() & {"pages"}
    options = tuple((str(key), fields[key]) for key in keys)
    sources.append(MediaSource(fields.get("url"), where, kind, options))
    return {"type": kind}
