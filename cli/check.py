"""`check`."""

from typing import TYPE_CHECKING, Any

import click

from aotpack.cli.build import WithTargetOptions, builder_progress, model_options
from aotpack.cli.report import print_rows
from aotpack.runtime.errors import AotpackError, OptionError
from aotpack.runtime.sizes import format_size

if TYPE_CHECKING:
    from aotpack.builder.forecast.stages import Footprint
    from aotpack.builder.source.pooling import Convert

_USUAL_CONTEXT = 8192


@click.command(cls=WithTargetOptions)
@model_options
@click.option(
    "--max-model-len",
    type=click.IntRange(min=1),
    metavar="INTEGER",
    help=f"The context to give the memory for. By default {_USUAL_CONTEXT}, or the model's limit.",
)
def check(
    model: str,
    target: str,
    revision: str | None,
    lora: str | None,
    convert: "Convert",
    language_model_only: bool,
    max_model_len: int | None,
    **flags: Any,
) -> None:
    """Say whether MODEL will build, and its size in each format. Needs no weights."""
    with builder_progress() as progress:
        from aotpack.builder.forecast.stages import forecast

        found = forecast(
            model,
            target=target,
            revision=revision,
            lora=lora,
            convert=convert,
            language_model_only=language_model_only,
            target_options={name: value for name, value in flags.items() if value is not None},
            progress=progress,
        )
    limit = found.max_model_len
    tokens = max_model_len or min(_USUAL_CONTEXT, limit)
    if tokens > limit:
        raise OptionError(f"--max-model-len {tokens} is above the model's limit of {limit}")
    print_rows(
        [
            ("Model", f"{found.name} ({found.architecture}) builds for {target}"),
            ("Memory", f"is for one request of {tokens:,} tokens; the model takes {limit:,}"),
            *((weights, _describe(each, tokens)) for weights, each in found.formats.items()),
        ]
    )


def _describe(footprint: "Footprint | AotpackError", tokens: int) -> str:
    if isinstance(footprint, AotpackError):
        return f"refused: {footprint}"
    parts = [f"weights {format_size(footprint.weights)}"]
    if footprint.cache_per_token:
        less = ", less past a window" if any(footprint.windows) else ""
        parts.append(f"cache {format_size(footprint.cache_per_token)} a token{less}")
    if footprint.state:
        parts.append(f"state {format_size(footprint.state)} a request")
    package, memory = format_size(footprint.package), format_size(footprint.memory(tokens))
    return f"package {package}, memory {memory} ({', '.join(parts)})"
