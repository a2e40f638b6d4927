"""`inspect` and `targets`."""

import json
from importlib.util import find_spec

import click

from aotpack.cli.build import BUILDER_NEEDS
from aotpack.cli.report import print_rows, verification_rows
from aotpack.runtime.package import Package
from aotpack.runtime.sizes import format_size
from aotpack.runtime.targets import find_target, target_names


@click.command()
@click.argument("file")
@click.option("--json", "as_json", is_flag=True, help="Print the manifest.")
def inspect(file: str, as_json: bool) -> None:
    """Describe a package. This runs none of its code."""
    package = Package.open(file)
    manifest = package.manifest
    if as_json:
        manifest["verification"].pop("sample", None)  # a thousand numbers, for `verify` alone
        click.echo(json.dumps(manifest, indent=2))
        return
    source, model = manifest["source"], manifest["model"]
    defaults = ", ".join(f"{name} {value}" for name, value in model["sampling_defaults"].items())
    print_rows(
        [
            ("Model", f"{source['model']} ({source['architecture']})"),
            ("Revision", source["revision"] or "none: built from a folder"),
            ("Target", manifest["target"]),
            ("Weights", manifest["weights"]),
            ("Size", format_size(package.size)),
            ("Context", f"{model['max_model_len']} tokens"),
            ("Vocabulary", f"{model['vocab_size']} tokens"),
            ("Sampling defaults", defaults or "none"),
            ("Format", f"version {manifest['format_version']}, by {manifest['producer']}"),
            *verification_rows(manifest["verification"]),
        ]
    )


@click.command()
def targets() -> None:
    """List the installed targets."""
    for index, name in enumerate(target_names()):
        target = find_target(name)
        if index:
            click.echo()
        print_rows(
            [
                (name, target.summary),
                ("  weights", ", ".join(target.weight_formats)),
                ("  builds here", _readiness(BUILDER_NEEDS + target.build_needs, target.extra)),
                ("  runs here", _readiness(target.run_needs, target.extra)),
            ]
        )


def _readiness(modules: tuple[str, ...], extra: str) -> str:
    return "yes" if all(map(find_spec, modules)) else f"no: install aotpack[{extra}]"
