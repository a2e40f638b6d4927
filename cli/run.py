"""`run`."""

import json
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any

import click

from aotpack.cli import vllm_flags
from aotpack.cli.options import (
    body_size_option,
    engine_options,
    image_memory_option,
    integer_option,
    media_options,
    model_name_option,
    take_package,
)
from aotpack.cli.run_arguments import ServingCommand, package_for
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.server.options import ServerOptions

_ENGINE_OPTIONS = {field.name for field in fields(EngineOptions)}


def _origins(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> tuple[str, ...]:
    """vLLM takes one JSON list, so that form works too."""
    if len(given) != 1 or not given[0].startswith("["):
        return given
    with suppress(ValueError):
        return tuple(map(str, json.loads(given[0])))
    raise click.BadParameter("it must be an origin, or a JSON list of them")


@click.command(cls=ServingCommand)
@click.argument("file", nargs=-1, required=True)
@click.option("--host", default=ServerOptions.host, help="0.0.0.0 lets other machines in.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=ServerOptions.port, help="0 picks a free one."
)
@click.option(
    "--api-key",
    multiple=True,
    envvar=["AOTPACK_API_KEY", "VLLM_API_KEY"],
    show_envvar=True,
    help="A key that clients must send. Repeatable.",
)
@model_name_option
@click.option(
    "--allowed-origins",
    multiple=True,
    callback=_origins,
    metavar="ORIGIN",
    help="A site whose pages may call the server. Repeatable.",
)
@body_size_option
@image_memory_option
@integer_option(
    "--max-num-queued-reqs",
    ServerOptions.max_num_queued_reqs,
    "Requests beyond --max-num-seqs that may wait.",
    minimum=0,
)
@integer_option(
    "--shutdown-timeout",
    ServerOptions.shutdown_timeout,
    "Seconds that open requests get after SIGTERM.",
    minimum=0,
)
@integer_option(
    "--log-stats-interval", ServerOptions.log_stats_interval, "Seconds between throughput lines."
)
@click.option("--disable-log-stats", is_flag=True, help="Log no throughput lines.")
@click.option("--disable-uvicorn-access-log", is_flag=True, help="Log no line for each request.")
@click.option("--seed", type=int, help="Draws the seeds of requests that bring none.")
@engine_options
@media_options
def run(file: tuple[str, ...], **options: Any) -> None:
    """Serve packages over OpenAI's and Anthropic's HTTP APIs.

    It also takes a `vllm serve` command line. SIGHUP swaps in the files that have changed.
    """
    vllm = vllm_flags.VllmFlags(options)
    own = ServerOptions(**{field.name: options.pop(field.name) for field in fields(ServerOptions)})
    engine = EngineOptions(**{name: options.pop(name) for name in _ENGINE_OPTIONS & options.keys()})
    from aotpack.runtime.server.loading import Source
    from aotpack.runtime.server.serve import serve, set_up_log

    def open_package(location: str, trust: dict[str, Any]) -> Package:
        vllm.check(package := take_package(location, dict(trust), private=True))
        return package

    set_up_log()
    pairs = zip(map(package_for, file), _trust_of_each(len(file), options), strict=True)
    serve([Source(each, partial(open_package, each, trust)) for each, trust in pairs], engine, own)


run.params += vllm_flags.parameters()


def _trust_of_each(count: int, trust: dict[str, Any]) -> list[dict[str, Any]]:
    if count > 1 and trust["signature"]:
        raise click.UsageError("--signature is for one package; put each of several at FILE.sig")
    if trust["sha256"] is None or count == 1:
        return [trust] * count
    if len(digests := trust["sha256"].split(",")) != count:
        raise click.UsageError(f"--sha256 needs {count} digests, separated by commas")
    return [trust | {"sha256": digest} for digest in digests]
