"""Brings messages in OpenAI's forms into the form that chat templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from aotpack.runtime.errors import RequestError

Message = Mapping[str, Any]

# The types of part that hold text, each with the key that holds it.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_TYPES = ("image_url", "image", "image_pil")
_VIDEO_TYPES = ("video_url", "video")


class ImageSource(NamedTuple):
    value: Any  # a URL, bytes, a path or a Pillow image
    where: str  # the field that it came from


def normalize(
    messages: Sequence[Message], *, takes_images: bool = False
) -> tuple[list[dict[str, Any]], list[ImageSource]]:
    """The messages for the template, and their images in order."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message", "messages")
    normalized, images = [], list[ImageSource]()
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
        result["content"] = _content(content, f"{where}.content", images if takes_images else None)
        normalized.append(result)
    return normalized, images


def text_of(part: Mapping[str, Any]) -> str:
    """The text of a content part that is not validated yet. An image has none."""
    return str(part.get(_TEXT_KEYS.get(str(part.get("type")), "text"), ""))


def with_parts(message: Message) -> Message:
    is_plain = isinstance(content := message["content"], str)
    return {**message, "content": [{"type": "text", "text": content}]} if is_plain else message


def with_one_system_message(messages: Sequence[Message]) -> Sequence[Message]:
    """Joins the system messages at the start. Those with images stay, to keep the images' order."""
    system = [message for message in messages if message["role"] == "system"]
    parts = [part for message in system for part in with_parts(message)["content"]]
    if not parts or not all("text" in part for part in parts):
        return messages
    first = {**system[0], "content": "\n\n".join(part["text"] for part in parts)}
    return [first, *(message for message in messages if message["role"] != "system")]


def _content(content: Any, where: str, images: list[ImageSource] | None) -> Any:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string or a list of parts", where)
    parts = [_part(part, f"{where}[{index}]", images) for index, part in enumerate(content)]
    if images is None or not parts:  # only a vision model's template knows parts
        return "\n".join(part["text"] for part in parts)
    return parts


def _part(part: Any, where: str, images: list[ImageSource] | None) -> dict[str, str]:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if key := _TEXT_KEYS.get(str(kind)):
        if not isinstance(part.get(key), str):
            raise RequestError(f"{where}.{key} must be a string", f"{where}.{key}")
        return {"type": "text", "text": part[key]}
    if kind in _VIDEO_TYPES:
        raise RequestError(f"{where} is a video, and video is not supported", where)
    if kind not in _IMAGE_TYPES or images is None:
        takes = "only text, and no images" if images is None else "text and image_url"
        raise RequestError(f"{where} has type {kind!r}, and this model takes {takes}", where)
    value = part.get(kind, part.get("url"))
    images.append(ImageSource(value.get("url") if isinstance(value, Mapping) else value, where))
    return {"type": "image"}
