"""`run-batch`, and what it shares with `generate --each`."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aotpack.cli.options import (
    body_size_option,
    engine_options,
    image_memory_option,
    media_options,
    model_name_option,
    show_notes,
    take_package,
)
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.server.options import ServerOptions

if TYPE_CHECKING:
    from aotpack.runtime.batch.job import Job

FILE_PATH = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("file")
@click.option(
    "-i",
    "--input-file",
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A request on each line, in OpenAI's batch format.",
)
@click.option(
    "-o", "--output-file", type=FILE_PATH, help="It is resumed. By default, standard output."
)
@model_name_option
@body_size_option
@image_memory_option
@engine_options
@media_options
def run_batch(file: str, input_file: Path, output_file: Path | None, **options: Any) -> None:
    """Answer a file of requests, as the server would."""
    from aotpack.runtime.batch.request_file import RequestFile

    run_job(RequestFile(input_file, options["max_body_size"]), file, output_file, options)


def run_job(job: "Job[Any]", file: str, output: Path | None, options: dict[str, Any]) -> None:
    from aotpack.cli.batch_display import displaying_batch
    from aotpack.runtime.batch.runner import run

    show_notes()
    names = options.keys() & {field.name for field in fields(ServerOptions)}
    server = ServerOptions(**{name: options.pop(name) for name in names})
    package = take_package(file, options, private=True)  # a rebuild must not end a night's work
    with displaying_batch(writes_to_stdout=output is None) as watcher:
        tally = run(job, package, EngineOptions(**options), server, output, watcher)
    if tally.failed == tally.total:
        raise click.ClickException("every input failed")
