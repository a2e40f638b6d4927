"""Options that several commands share."""

import json
import logging
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

import click

from aotpack.runtime.api.llm import LLM
from aotpack.runtime.errors import OptionError, RequestError
from aotpack.runtime.package import Package
from aotpack.runtime.package.tasks import Task, require_task
from aotpack.runtime.params.engine import DEFAULT_MAX_IMAGES, EngineOptions, parse_image_limit
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.params.speculation import parse_speculative_config
from aotpack.runtime.sizes import parse_size

Command = TypeVar("Command", bound=Callable[..., Any])

POSITIVE = click.IntRange(min=1)


def size_in_bytes(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(text, "it")
    except OptionError as error:
        raise click.BadParameter(str(error)) from None


def _json_checked_by(check: Callable[[Any], object]) -> Callable[..., Any]:
    def parse(context: click.Context, option: click.Parameter, text: str | None) -> Any:
        try:
            value = None if text is None else json.loads(text)
            check(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None
        return value

    return parse


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


pixel_options = _together(
    click.option("--min-pixels", type=POSITIVE, help="Enlarge a smaller image to this area."),
    click.option("--max-pixels", type=POSITIVE, help="Shrink a larger image to this area."),
)

engine_options = _together(
    click.option("--device", help="Where to run, or which variant, such as avx2."),
    click.option("--threads", type=POSITIVE, help="By default, one for each usable core."),
    click.option("--max-model-len", type=POSITIVE, help="Tokens in a prompt and its answer."),
    click.option(
        "--max-num-seqs",
        type=POSITIVE,
        default=EngineOptions.max_num_seqs,
        help="Requests that run at once.",
    ),
    click.option(
        "--max-num-batched-tokens",
        type=POSITIVE,
        default=EngineOptions.max_num_batched_tokens,
        help="Tokens in one step.",
    ),
    click.option(
        "--kv-cache-memory", metavar="SIZE", callback=size_in_bytes, help="Such as 512M or 2G."
    ),
    click.option(
        "--enable-prefix-caching/--no-enable-prefix-caching",
        default=True,
        help="Reuse the work on prompts that begin alike.",
    ),
    click.option(
        "--speculative-config",
        metavar="JSON",
        callback=_json_checked_by(parse_speculative_config),
        help='{"method": "ngram"} guesses tokens from earlier text, and checks several a step.',
    ),
    click.option(
        "--split-special-tokens",
        is_flag=True,
        help="Keep a special token's text as text, unless the chat template wrote it.",
    ),
    pixel_options,
)

media_options = _together(
    click.option(
        "--allowed-media-domains",
        metavar="HOST",
        multiple=True,
        help="Fetch image URLs from this host. Repeatable, or separated by commas.",
    ),
    click.option("--allowed-local-media-path", metavar="DIR", help="Read file: URLs under this."),
    click.option(
        "--limit-pixels-per-image",
        type=POSITIVE,
        help="Like --max-pixels, but no request can raise it.",
    ),
    click.option(
        "--limit-mm-per-prompt",
        metavar="JSON",
        callback=_json_checked_by(parse_image_limit),
        help=f'Images in one request.  [default: {{"image": {DEFAULT_MAX_IMAGES}}}]',
    ),
)

sampling_options = _together(
    click.option("--max-tokens", type=POSITIVE, help="By default, until the model stops."),
    click.option("--temperature", type=float, help="0 is greedy. By default, the model's own."),
    click.option("--top-p", type=float),
    click.option("--top-k", type=int),
    click.option("--min-p", type=float),
    click.option("--repetition-penalty", type=float),
    click.option("--seed", type=int),
    click.option("--stop", multiple=True, help="Text that ends the answer. Repeatable."),
)


def open_package(file: str, options: dict[str, Any], task: Task) -> LLM:
    """The engine's notes go to standard error."""
    logging.basicConfig(format="Note: %(message)s")
    logging.getLogger("aotpack").setLevel(logging.INFO)
    package = Package.open(file)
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
