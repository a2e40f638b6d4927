"""`generate` and `chat`."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from aotpack.cli.options import engine_options, open_package, sampling_options, take_sampling_params
from aotpack.runtime import CompletionOutput, RequestError

system_option = click.option("--system", metavar="TEXT", help="A system message.")


@click.command()
@click.argument("file")
@click.argument("prompt")
@system_option
@click.option("--image", "images", metavar="FILE", multiple=True, help="Repeatable.")
@click.option("--raw", is_flag=True, help="Continue the text, with no chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print the text, token ids and logprobs.")
@sampling_options
@engine_options
def generate(
    file: str,
    prompt: str,
    system: str | None,
    images: tuple[str, ...],
    raw: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Answer one PROMPT. A model with no chat template continues it."""
    if raw and (system or images):
        raise click.UsageError(
            "--system and --image need the chat template, which --raw leaves out"
        )
    params = take_sampling_params(options, logprobs=0 if as_json else None)
    with open_package(file, options, "generate") as llm:
        as_chat = bool(system or images) or (llm.has_chat_template and not raw)
        messages = [*_opening(system), _question(prompt, images)]
        if not as_json:
            _print(llm.stream(messages if as_chat else prompt, params))
            return
        (result,) = llm.chat(messages, params) if as_chat else llm.generate(prompt, params)
    names = ("text", "prompt_token_ids", "token_ids", "logprobs", "finish_reason")
    click.echo(json.dumps({name: getattr(result, name) for name in names}))


@click.command()
@click.argument("file")
@system_option
@sampling_options
@engine_options
def chat(file: str, system: str | None, **options: Any) -> None:
    """Talk to a model.

    /image FILE attaches a picture to the next message, and /clear forgets the conversation.
    Ctrl-C stops an answer, and Ctrl-D ends.
    """
    params = take_sampling_params(options)
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 - gives input() editing and history
    else:
        piped: Any = sys.stdin
        piped.reconfigure(encoding="utf-8-sig")  # or a byte-order mark would begin the first line
    with open_package(file, options, "generate") as llm:
        if not llm.has_chat_template:
            raise click.ClickException("this package has no chat template; use `aotpack generate`")
        messages = _opening(system)
        images: list[str] = []
        while (line := _read_line("> " if interactive else "")) is not None:
            if line.strip() == "/clear":
                messages, images = _opening(system), []
            elif line.startswith("/image "):
                images.append(line.removeprefix("/image ").strip())
            elif line.strip():
                question, images = _question(line, images), []
                try:
                    with closing(llm.stream([*messages, question], params)) as stream:
                        messages += [question, {"role": "assistant", "content": _print(stream)}]
                except KeyboardInterrupt:
                    click.echo()
                except RequestError as error:
                    if not interactive:
                        raise
                    click.echo(f"Error: {error}. /clear starts again.", err=True)


def _opening(system: str | None) -> list[dict[str, Any]]:
    return [{"role": "system", "content": system}] if system else []


def _question(text: str, images: Sequence[str]) -> dict[str, Any]:
    parts = [{"type": "image", "image": Path(image)} for image in map(os.path.expanduser, images)]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def _read_line(prompt: str) -> str | None:
    try:
        return input(prompt)
    except EOFError:
        return None


def _print(stream: Iterable[CompletionOutput]) -> str:
    text = ""
    for output in stream:
        click.echo(output.text, nl=False)
        text += output.text
    click.echo()
    return text
