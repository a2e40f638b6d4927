"""Options that several commands share."""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from aotpack.cli.download_display import displaying_download
from aotpack.runtime.api.llm import LLM
from aotpack.runtime.errors import RequestError
from aotpack.runtime.package import Package
from aotpack.runtime.package.tasks import Task, require_task
from aotpack.runtime.params.engine import (
    DEFAULT_MEDIA_LIMITS,
    MAX_TEMPLATE_CHARACTERS,
    EngineOptions,
    parse_media_limits,
)
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.params.speculative import parse_speculative_config
from aotpack.runtime.server.options import ServerOptions
from aotpack.runtime.sizes import parse_size

_TOKEN_UNITS = {"k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _parsed_by(parse: Callable[[str], Any]) -> Callable[..., Any]:
    def callback(context: click.Context, option: click.Parameter, text: str | None) -> Any:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def _token_count(text: str) -> int:
    """As in vLLM, a k is 1000 and a K is 1024."""
    try:
        unit = _TOKEN_UNITS.get(text[-1:])
        count = round(float(text[:-1]) * unit) if unit else int(text)
    except (ValueError, OverflowError):
        count = 0
    if count < 1:
        raise ValueError(f"it must be a count of 1 or more, such as 4096 or 4K, not {text!r}")
    return count


def _template_text(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        with Path(given).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEMPLATE_CHARACTERS + 1)
    except OSError as error:
        raise ValueError(f"cannot read {given}: {error.strerror}") from None
    if len(text) > MAX_TEMPLATE_CHARACTERS:
        raise ValueError(f"{given} has over {MAX_TEMPLATE_CHARACTERS} characters")
    return text


def integer_option(flag: str, default: float | None, help: str, minimum: int = 1) -> Decorator:
    return click.option(flag, type=click.IntRange(min=minimum), default=default, help=help)


def size_option(flag: str, default: str | None, help: str) -> Decorator:
    callback = _parsed_by(lambda text: parse_size(text, "it"))
    return click.option(flag, metavar="SIZE", default=default, callback=callback, help=help)


def _media_counts(text: str) -> Any:
    """JSON, or vLLM's older form, such as image=5,video=1."""
    if re.fullmatch(r"\w+=\d+(,\w+=\d+)*", text):
        return {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", text)}
    return json.loads(text)


def _json_option(
    flag: str, check: Callable[[Any], object], help: str, read: Callable[[str], Any] = json.loads
) -> Decorator:
    def parse(text: str) -> Any:
        check(value := read(text))
        return value

    return click.option(flag, metavar="JSON", callback=_parsed_by(parse), help=help)


def _together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


pixel_options = _together(
    integer_option("--min-pixels", None, "Enlarge a smaller image or frame to this area."),
    integer_option("--max-pixels", None, "Shrink a larger image or frame to this area."),
)

video_options = _together(
    click.option("--fps", type=float, help="Take this many frames from each second of a video."),
    integer_option("--num-frames", None, "Take this many frames, or at most so many with --fps."),
    integer_option("--max-video-pixels", None, "Shrink a video's frames to this area in all."),
)

file_options = _together(
    click.option("--image", "images", metavar="FILE", multiple=True, help="Or a PDF. Repeatable."),
    click.option("--video", "videos", metavar="FILE", multiple=True, help="Repeatable."),
)

trust_options = _together(
    click.option(
        "--sha256", metavar="DIGEST", help="Refuse any other file. A URL needs this or a key."
    ),
    click.option("--public-key", metavar="FILE", help="Refuse a file that this key did not sign."),
    click.option("--signature", metavar="FILE", help="A path or a URL. By default, FILE.sig."),
)

engine_options = _together(
    trust_options,
    click.option("--device", help="Where to run, or which variant, such as avx2."),
    integer_option("--threads", None, "By default, one for each usable core."),
    click.option(
        "--max-model-len",
        metavar="COUNT",
        callback=_parsed_by(lambda text: None if text in ("auto", "-1") else _token_count(text)),
        help="Tokens in a prompt and its answer, such as 4096, 4K or auto.",
    ),
    integer_option("--max-num-seqs", EngineOptions.max_num_seqs, "Requests that run at once."),
    click.option(
        "--max-num-batched-tokens",
        metavar="COUNT",
        type=str,
        default=EngineOptions.max_num_batched_tokens,
        callback=_parsed_by(_token_count),
        help="Tokens in one step.",
    ),
    size_option("--kv-cache-memory", None, "Such as 512M or 2G."),
    click.option(
        "--gpu-memory-utilization",
        type=click.FloatRange(0, 1, min_open=True),
        metavar="SHARE",
        help="Of the device's memory, for the weights and the cache.",
    ),
    click.option(
        "--enable-prefix-caching/--no-enable-prefix-caching",
        default=True,
        help="Reuse the work on prompts that begin alike.",
    ),
    _json_option(
        "--speculative-config",
        parse_speculative_config,
        'Guess tokens, and check several a step: {"method": "ngram"} from earlier text, or '
        '{"method": "draft_model", "model": "small.pkg"} with a small model.',
    ),
    click.option(
        "--split-special-tokens",
        is_flag=True,
        help="Keep a special token's text as text, unless the chat template wrote it.",
    ),
    click.option(
        "--chat-template",
        metavar="FILE",
        callback=_parsed_by(_template_text),
        help="Jinja, or a file of it, in place of the package's own.",
    ),
    pixel_options,
    video_options,
)

media_limit_option = _json_option(
    "--limit-mm-per-prompt",
    parse_media_limits,
    f"Images and videos in one request.  [default: {json.dumps(DEFAULT_MEDIA_LIMITS)}]",
    read=_media_counts,
)

media_options = _together(
    click.option(
        "--allowed-media-domains",
        metavar="HOST",
        multiple=True,
        help="Fetch image and video URLs from this host. Repeatable, or separated by commas.",
    ),
    click.option("--allowed-local-media-path", metavar="DIR", help="Read file: URLs under this."),
    integer_option(
        "--limit-pixels-per-image", None, "Like --max-pixels, but no request can raise it."
    ),
    media_limit_option,
)

# The server's, which a batch takes too.
model_name_option = click.option(
    "--served-model-name", multiple=True, help="By default, its adapter's or model's. Repeatable."
)
body_size_option = size_option(
    "--max-body-size", f"{ServerOptions.max_body_size >> 20}M", "Of one request."
)
image_memory_option = size_option(
    "--image-memory",
    f"{ServerOptions.image_memory >> 30}G",
    "For the images of all open requests, being decoded or waiting.",
)

sampling_options = _together(
    integer_option("--max-tokens", None, "By default, until the model stops."),
    click.option("--temperature", type=float, help="0 is greedy. By default, the model's own."),
    click.option("--top-p", type=float),
    click.option("--top-k", type=int),
    click.option("--min-p", type=float),
    click.option("--repetition-penalty", type=float),
    click.option("--seed", type=int),
    click.option("--stop", multiple=True, help="Text that ends the answer. Repeatable."),
)


def take_package(file: str, options: dict[str, Any], **keywords: Any) -> Package:
    """Opens a path or a URL, and removes the options that say which file to trust."""
    trust = {name: options.pop(name) for name in ("sha256", "public_key", "signature")}
    with displaying_download() as watcher:
        return Package.open(file, watcher=watcher, **trust, **keywords)


def show_notes() -> None:
    """The engine's go to standard error."""
    logging.basicConfig(format="Note: %(message)s")
    logging.getLogger("aotpack").setLevel(logging.INFO)


def open_package(file: str, options: dict[str, Any], task: Task) -> LLM:
    show_notes()
    package = take_package(file, options)
    require_task(package.manifest["model"], task)
    return LLM(package, **options)


def take_sampling_params(options: dict[str, Any], **more: Any) -> SamplingParams:
    """Removes the sampling options, which leaves the engine's."""
    names = options.keys() & {field.name for field in fields(SamplingParams)}
    try:
        return SamplingParams(**{name: options.pop(name) for name in names}, **more)
    except RequestError as error:
        flag = "--" + str(error.field).replace("_", "-")
        raise click.BadParameter(str(error), param_hint=flag) from None
