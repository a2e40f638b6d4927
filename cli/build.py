"""`build` and `verify`."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import click

from aotpack.cli.options import pixel_options, take_package, trust_options, video_options
from aotpack.cli.report import print_rows, verification_rows
from aotpack.runtime.errors import PluginError
from aotpack.runtime.package import Package
from aotpack.runtime.replay import replay
from aotpack.runtime.sizes import format_size
from aotpack.runtime.targets import find_target, how_to_install, is_installed, target_names

if TYPE_CHECKING:
    from aotpack.builder import Progress

BUILDER_NEEDS = ("torch", "transformers")


class WithTargetOptions(click.Command):
    """Adds the flags that the installed targets declare."""

    def get_params(self, context: click.Context) -> list[click.Parameter]:
        *own, help_option = super().get_params(context)
        taken = {parameter.name for parameter in (*own, help_option)}
        return [*own, *(x for x in self._target_options if x.name not in taken), help_option]

    @cached_property
    def _target_options(self) -> list[click.Parameter]:
        flags: dict[str, click.Parameter] = {}
        for name in target_names():
            with suppress(PluginError):  # reported by `targets`, and by a build for that target
                for option in find_target(name).options:
                    flags[option.name] = click.Option(
                        ["--" + option.name.replace("_", "-")],
                        metavar="INTEGER" if isinstance(option.default, int) else "TEXT",
                        multiple=True,
                        callback=_as_the_target_takes_it,
                        help=f"{name}: {option.help}  [default: {option.default}]",
                    )
        return list(flags.values())


def _as_the_target_takes_it(
    context: click.Context, flag: click.Parameter, values: tuple[str, ...]
) -> str | int | None:
    """Targets may give one name to options of different kinds."""
    if not values:
        return None
    for option in find_target(context.params["target"]).options:
        if option.name == flag.name and option.repeatable:
            return ",".join(values)
        if option.name == flag.name and isinstance(option.default, int):
            return int(click.INT(values[-1], flag, context))
    return values[-1]


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """What says which model is built, and for which target."""
    options = [
        click.argument("model"),
        click.option(
            "--target", default="cpu", is_eager=True, help="`aotpack targets` lists them."
        ),
        click.option("--revision", help="A branch, tag or commit on the hub."),
        click.option("--lora", metavar="ADAPTER", help="A peft folder or hub id to merge in."),
        click.option(
            "--convert", type=click.Choice(["embed"]), help="Build an embedder, whatever its task."
        ),
        click.option(
            "--language-model-only", is_flag=True, help="Leave out any tower, and take only text."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command(cls=WithTargetOptions)
@model_options
@click.option(
    "--weights", default="int8", help="f32, bf16, int8 or int4; each target lists its own."
)
@click.option("-o", "--output", metavar="FILE", help="By default, artifacts/NAME-TARGET.pkg.")
@click.option("--verify/--no-verify", default=True, help="Hold the package to transformers.")
@click.option("--dump", metavar="DIR", help="Write the graphs after each stage, and the code.")
@pixel_options
@video_options
@click.pass_context
def build(context: click.Context, /, **flags: Any) -> None:
    """Compile MODEL into one package, and print the package's path.

    MODEL is the hub id or folder of a checkpoint or a LoRA adapter, or a GGUF file.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so as to clean up
    with builder_progress() as progress:
        from aotpack.builder import build as build_package

        # The declared flags are `build`'s parameters, and the rest are the targets'.
        own = {name: flags.pop(name) for name in (str(x.name) for x in context.command.params)}
        target_options = {name: value for name, value in flags.items() if value is not None}
        path = build_package(**own, target_options=target_options, progress=progress)
    package = Package.open(path)
    rows = [("Size", format_size(package.size)), ("SHA-256", package.sha256)]
    print_rows(verification_rows(package.manifest["verification"]) + rows)
    click.echo(path)


@click.command()
@click.argument("file")
@click.option("--model", help="A hub id or folder to compare with again. Needs the build extra.")
@click.option("--lora", metavar="ADAPTER", help="The adapter, if --model is its base.")
@click.option("--device", help="Where to run, or which variant.")
@trust_options
def verify(
    file: str, model: str | None, lora: str | None, device: str | None, **trust: Any
) -> None:
    """Check that a package is whole, and that it computes on this host what it should."""
    if lora and not model:
        raise click.UsageError("--lora needs --model")
    if model and device:
        raise click.UsageError(
            "--model checks every variant that can run here, so it takes no --device"
        )
    package = take_package(file, trust)
    package.check_members()
    rows = [("Checksums", f"all {len(package.manifest['members'])} members are whole")]
    if model:
        with builder_progress() as progress:
            from aotpack.builder.verify.again import verify_against

            rows += verification_rows(verify_against(package, model, progress, lora))
    else:
        rows.append(("On this host", replay(package, device)))
    print_rows(rows)


@contextmanager
def builder_progress() -> Iterator["Progress"]:
    if missing := [module for module in BUILDER_NEEDS if not is_installed(module)]:
        cure = how_to_install("aotpack[build]")
        raise click.ClickException(
            f"this needs the builder, and {missing[0]} is not installed: {cure}"
        )
    # Between ops PyTorch's threads would spin, which on a busy machine takes the core from the one
    # that they wait for. OpenMP reads this when PyTorch is first imported.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from aotpack.cli.progress_display import displaying_progress

    with displaying_progress() as progress:
        yield progress
