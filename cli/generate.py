"""`generate` and `chat`."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from aotpack.cli.batch import FILE_PATH, run_job
from aotpack.cli.options import (
    engine_options,
    file_options,
    image_memory_option,
    media_limit_option,
    open_package,
    sampling_options,
    take_sampling_params,
)
from aotpack.cli.prompt_files import read_prompt, read_schema
from aotpack.cli.terminal import printable
from aotpack.runtime import (
    CompletionOutput,
    OptionError,
    RequestError,
    RequestOutput,
    StructuredOutputsParams,
)
from aotpack.runtime.inputs.images.pages import parse_pages

Attachment = tuple[str, str]  # "image" or "video", and its path
# A terminal may put quotes around a file that is dropped on it.
_ATTACH = re.compile(r"""/(?P<kind>image|video) +(?P<quote>["']?)(?P<path>.+?)(?P=quote)\s*""")

system_option = click.option("--system", metavar="TEXT", help="A system message.")


def _checked_pages(context: click.Context, option: click.Parameter, pages: str | None) -> Any:
    try:
        if pages is not None:
            parse_pages(pages)
    except OptionError as error:
        raise click.BadParameter(str(error)) from None
    return pages


@click.command()
@click.argument("file")
@click.argument("prompt")
@system_option
@file_options
@click.option("--pages", callback=_checked_pages, help="Of each PDF or TIFF, such as 1-3,5.")
@click.option("--json-schema", type=FILE_PATH, help="Answer in JSON that fits this schema.")
@click.option(
    "--each",
    metavar="FOLDER_OR_GLOB",
    help="Ask about each picture, PDF or clip, and write a line of JSON for each.",
)
@click.option("-o", "--output-file", type=FILE_PATH, help="For --each. It is resumed.")
@image_memory_option
@click.option("--raw", is_flag=True, help="Continue the text, with no chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print the text, token ids and logprobs.")
@sampling_options
@engine_options
@media_limit_option
def generate(
    file: str,
    prompt: str,
    system: str | None,
    images: tuple[str, ...],
    videos: tuple[str, ...],
    pages: str | None,
    json_schema: Path | None,
    each: str | None,
    output_file: Path | None,
    raw: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Answer one PROMPT, or with - standard input. A model with no chat template continues it."""
    attached = [*(("image", path) for path in images), *(("video", path) for path in videos)]
    if raw and (system or attached):
        raise click.UsageError(
            "--system, --image and --video need the chat template, which --raw leaves out"
        )
    if each is not None and (attached or raw or as_json):
        raise click.UsageError("--each does not go with --image, --video, --raw or --json")
    if each is None and output_file:
        raise click.UsageError("-o is for --each")
    if each is None and pages and not images:
        raise click.UsageError("--pages is for --image and --each")
    if prompt == "-":
        prompt = read_prompt() if raw else read_prompt().rstrip("\n")
    messages = [*_opening(system), _question(prompt, attached)]
    schema = read_schema(json_schema) if json_schema else None
    shape = None if schema is None else StructuredOutputsParams(json=schema)
    params = take_sampling_params(
        options, logprobs=0 if as_json else None, structured_outputs=shape
    )
    media = {"pages": pages} if pages else None
    if each is not None:
        from aotpack.runtime.batch.each_file import EachFile, chat_request

        own = [Path(path) for path in (file, json_schema, output_file) if path]
        stdout, stderr = 1, 2
        job = EachFile(each, chat_request(messages, params, media), [*own, stdout, stderr])
        run_job(job, file, output_file, options)
        return
    del options["image_memory"]  # one request needs no budget
    with open_package(file, options, "generate") as llm:
        as_chat = bool(system or attached) or (llm.has_chat_template and not raw)
        if not as_json:
            asked = messages if as_chat else prompt
            answer = _print(llm.stream(asked, params, mm_processor_kwargs=media))
        elif as_chat:
            answer = _print_json(llm.chat(messages, params, mm_processor_kwargs=media)[0])
        else:
            answer = _print_json(llm.generate(prompt, params)[0])
    if shape and (answer.finish_reason != "stop" or isinstance(answer.stop_reason, str)):
        raise click.ClickException("the answer was cut short, so it may not fit the schema")


@click.command()
@click.argument("file")
@system_option
@sampling_options
@engine_options
def chat(file: str, system: str | None, **options: Any) -> None:
    """Talk to a model.

    /image FILE attaches a picture or a PDF to the next message, and /video FILE a clip. /clear
    forgets the conversation. Ctrl-C stops an answer, and Ctrl-D ends.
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
        attached: list[Attachment] = []
        while (line := _read_line("> " if interactive else "")) is not None:
            if line.strip() == "/clear":
                messages, attached = _opening(system), []
            elif line.strip() in ("/image", "/video"):
                click.echo(f"Give a file, as in {line.strip()} FILE.", err=True)
            elif command := _ATTACH.fullmatch(line):
                attached.append((command["kind"], command["path"]))
            elif line.strip():
                question, attached = _question(line, attached), []
                try:
                    with closing(llm.stream([*messages, question], params)) as stream:
                        answer = _print(stream).text
                    messages += [question, {"role": "assistant", "content": answer}]
                except KeyboardInterrupt:
                    click.echo()
                except RequestError as error:
                    if not interactive:
                        raise
                    click.echo(f"Error: {printable(str(error))}. /clear starts again.", err=True)


def _opening(system: str | None) -> list[dict[str, Any]]:
    return [{"role": "system", "content": system}] if system else []


def _question(text: str, attached: Sequence[Attachment]) -> dict[str, Any]:
    # Path's own expanduser raises for an unknown user.
    parts = [{"type": kind, kind: Path(os.path.expanduser(path))} for kind, path in attached]  # noqa: PTH111
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def _read_line(prompt: str) -> str | None:
    try:
        return input(prompt)
    except EOFError:
        return None


def _print(stream: Iterable[CompletionOutput]) -> CompletionOutput:
    """Returns its last output, with all of the text."""
    text = ""
    for output in stream:
        click.echo(output.text, nl=False)
        text += output.text
    click.echo()
    return replace(output, text=text)


def _print_json(result: RequestOutput) -> CompletionOutput:
    names = ("text", "prompt_token_ids", "token_ids", "logprobs", "finish_reason")
    click.echo(json.dumps({name: getattr(result, name) for name in names}))
    return result.outputs[0]
