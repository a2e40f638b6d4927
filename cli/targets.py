"""`targets`."""

from importlib.util import find_spec

import click

from aotpack.cli.build import BUILDER_NEEDS
from aotpack.cli.report import Rows, print_rows
from aotpack.runtime.errors import PluginError
from aotpack.runtime.targets import Target, executor_class, find_target, target_names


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


def _rows(target: Target) -> Rows:
    can_build = all(map(find_spec, BUILDER_NEEDS + target.build_needs))
    extras = ",".join(dict.fromkeys(["build", target.extra]))
    flags = ["--" + option.name.replace("_", "-") for option in target.options]
    return [
        ("weights", ", ".join(target.weight_formats)),
        *([("options", ", ".join(flags))] if flags else []),
        *(_op_rows(target) if can_build else [("ops", "listed once it can build")]),
        ("builds here", "yes" if can_build else f"no: install aotpack[{extras}]"),
        ("runs here", _where_it_runs(target)),
        ("on hardware", target.hardware or "not stated"),
    ]


def _op_rows(target: Target) -> Rows:
    from aotpack.builder.backend import BUILT_IN, DECOMPOSED, find_lowerings
    from aotpack.builder.decompositions import DECOMPOSITIONS

    warnings: list[str] = []
    _, providers = find_lowerings(target, warnings.append)
    providers = dict.fromkeys(DECOMPOSITIONS, DECOMPOSED) | providers
    ops = (op if by == BUILT_IN else f"{op} ({by})" for op, by in sorted(providers.items()))
    return [("ops", ", ".join(ops)), *(("warning", warning) for warning in warnings)]


def _where_it_runs(target: Target) -> str:
    if not all(map(find_spec, target.run_needs)):
        return f"no: install aotpack[{target.extra}]"
    device = executor_class(target).find_device()
    return f"yes, on {device}" if device else "only by its check route, with --device cpu"
