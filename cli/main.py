"""The entry point. Each command imports its slow dependencies only when it runs."""

import logging
import sys
from typing import Any

import click

from aotpack.cli import batch, bench, build, check, describe, embed, generate, run, targets, unpack
from aotpack.cli.terminal import printable
from aotpack.runtime.errors import AotpackError


class _Commands(click.Group):
    def main(self, *arguments: Any, **keywords: Any) -> Any:
        if sys.platform == "win32":  # where a pipe would get the ANSI code page
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
        # On Windows, click would expand ~, * and %NAME% in a prompt.
        return super().main(*arguments, windows_expand_args=False, **keywords)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except AotpackError as error:
            raise _failure(error) from None
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except (OSError, UnicodeError) as error:  # of the terminal, or of a pipe in its place
            raise _failure(error) from None


def _failure(error: Exception) -> click.ClickException:
    """It may quote a file's name."""
    return click.ClickException("\n".join(map(printable, str(error).expandtabs().split("\n"))))


@click.group(cls=_Commands, context_settings={"show_default": True, "max_content_width": 100})
@click.version_option(package_name="aotpack")
def main() -> None:
    """Compile a Hugging Face model into one file, and run it without PyTorch."""
    logging.getLogger("aotpack").handlers.clear()  # unlike the library, a command shows warnings


for command in (
    batch.run_batch,
    bench.bench,
    build.build,
    build.verify,
    check.check,
    describe.inspect,
    targets.targets,
    embed.embed,
    generate.chat,
    generate.generate,
    run.run,
    unpack.unpack,
):
    main.add_command(command)
main.add_command(run.run, "serve")
