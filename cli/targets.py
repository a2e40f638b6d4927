"""`targets`."""

import click

from aotpack.cli.build import BUILDER_NEEDS
from aotpack.cli.report import Rows, print_rows
from aotpack.runtime.errors import PluginError
from aotpack.runtime.targets import (
    Target,
    executor_class,
    find_target,
    how_to_install,
    is_installed,
    target_names,
    why_not_installable,
)


@click.command()
def targets() -> None:
    """List the installed targets, and what each can do here."""
    for index, name in enumerate(target_names()):
        if index:
            click.echo()
        try:
            target = find_target(name)
            print_rows([(name, target.summary), *((f"  {k}", text) for k, text in _rows(target))])
        except PluginError as error:
            print_rows([(name, str(error))])
        except Exception as error:  # looking for its device runs the plugin's own code
            print_rows([(name, f"plugin {name} is broken: it raised {error!r}")])


def _rows(target: Target) -> Rows:
    obstacle = _obstacle(target, target.build_needs, *_lacking(BUILDER_NEEDS, "aotpack[build]"))
    flags = ["--" + option.name.replace("_", "-") for option in target.options]
    return [
        ("weights", ", ".join(target.weight_formats)),
        *([("options", ", ".join(flags))] if flags else []),
        *([("ops", "listed where it can build")] if obstacle else _op_rows(target)),
        ("builds here", obstacle or "yes"),
        ("runs here", _where_it_runs(target)),
        ("on hardware", target.hardware or "not stated"),
    ]


def _op_rows(target: Target) -> Rows:
    from aotpack.builder.lowering.backend import BUILT_IN, DECOMPOSED, find_lowerings
    from aotpack.builder.lowering.decompose import decomposable

    warnings: list[str] = []
    _, providers = find_lowerings(target, warnings.append)
    providers = dict.fromkeys(decomposable(providers), DECOMPOSED) | providers
    ops = (op if by == BUILT_IN else f"{op} ({by})" for op, by in sorted(providers.items()))
    return [("ops", ", ".join(ops)), *(("warning", warning) for warning in warnings)]


def _where_it_runs(target: Target) -> str:
    if obstacle := _obstacle(target, target.run_needs):
        return obstacle
    device = executor_class(target).find_device()
    return f"yes, on {device}" if device else "only by its check route, with --device cpu"


def _lacking(modules: tuple[str, ...], requirement: str) -> list[str]:
    return [requirement or module for module in modules if not is_installed(module)]


def _obstacle(target: Target, modules: tuple[str, ...], *also_lacking: str) -> str | None:
    if reason := why_not_installable(target, modules):
        return f"no: it {reason}"
    lacking = [*also_lacking, *_lacking(modules, target.requirement)]
    return f"no: {how_to_install(*lacking)}" if lacking else None
