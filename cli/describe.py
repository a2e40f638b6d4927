"""`inspect`."""

import json

import click

from aotpack.cli.report import Rows, print_rows, verification_rows
from aotpack.runtime.errors import AotpackError
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import Manifest, ModelSpec
from aotpack.runtime.package.tasks import is_recurrent, main_program, tasks_of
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
            *_task_rows(manifest),
            ("Format", f"version {manifest['format_version']}, by {manifest['producer']}"),
            *_op_rows(manifest["ops"]),
            *verification_rows(manifest["verification"]),
            *_hardware_rows(manifest["target"]),
        ]
    )


def _task_rows(manifest: Manifest) -> Rows:
    model = manifest["model"]
    rows = [("Tasks", ", ".join(tasks_of(model)))]
    if pooling := model.get("pooling"):
        steps = f"{pooling['method']}, activation {pooling['activation']}"
        rows.append(("Pooling", f"{steps}, width {pooling['width']}"))
        rows += [("Labels", ", ".join(pooling["labels"]))] if pooling["labels"] else []
    else:
        defaults = [f"{name} {value}" for name, value in model["sampling_defaults"].items()]
        rows.append(("Sampling defaults", ", ".join(defaults) or "none"))
    if is_recurrent(manifest):
        rows.append(("Prefix caching", "off, as is speculation: the model has recurrent state"))
    elif main_program(manifest) == "decoder":
        rows.append(("Prefix caching", "on"))
    return rows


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


def _op_rows(providers: dict[str, str]) -> Rows:
    return [
        (f"Ops, {provider}", ", ".join(op for op in providers if providers[op] == provider))
        for provider in sorted(set(providers.values()))
    ]
