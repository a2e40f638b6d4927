"""`inspect`."""

import json

import click

from aotpack.cli.report import Rows, print_rows, verification_rows
from aotpack.runtime.errors import AotpackError
from aotpack.runtime.manifest import ModelSpec
from aotpack.runtime.package import Package
from aotpack.runtime.sizes import format_size
from aotpack.runtime.targets import find_target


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
    options = [f"{name} {value}" for name, value in manifest["target_options"].items()]
    print_rows(
        [
            ("Model", f"{source['model']} ({source['architecture']})"),
            ("Revision", source["revision"] or "none: built from a folder"),
            ("Target", ", ".join([manifest["target"], *options])),
            ("Weights", manifest["weights"]),
            ("Size", format_size(package.size)),
            ("Context", f"{model['max_model_len']} tokens"),
            ("Vocabulary", f"{model['vocab_size']} tokens"),
            *_image_rows(model),
            ("Sampling defaults", defaults or "none"),
            ("Format", f"version {manifest['format_version']}, by {manifest['producer']}"),
            *_op_rows(manifest["ops"]),
            *verification_rows(manifest["verification"]),
            *_hardware_rows(manifest["target"]),
        ]
    )


def _image_rows(model: ModelSpec) -> Rows:
    if not (vision := model.get("vision")):
        return []
    bounds = {"min_pixels": vision["min_pixels"], "max_pixels": vision["max_pixels"]}
    limits = [f"{name} {value}" for name, value in bounds.items() if value]
    return [("Images", ", ".join([vision["family"], *limits]))]


def _hardware_rows(name: str) -> Rows:
    try:
        return [("On hardware", find_target(name).hardware or "not stated")]
    except AotpackError as error:
        return [("On hardware", str(error))]


def _op_rows(implementations: dict[str, str]) -> Rows:
    return [
        (
            f"Ops, {provider}",
            ", ".join(op for op in implementations if implementations[op] == provider),
        )
        for provider in sorted(set(implementations.values()))
    ]
