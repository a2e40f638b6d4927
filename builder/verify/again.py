"""Verifies a finished package again, by repeating the stages of its build that round weights."""

from aotpack.builder.capture.programs import capture_programs
from aotpack.builder.errors import VerificationError
from aotpack.builder.graph import Graph
from aotpack.builder.lowering.backend import Backend
from aotpack.builder.passes.residual_streams import has_scaled_streams, scale_residual_streams
from aotpack.builder.progress import Progress, naming_failures
from aotpack.builder.quantization.forms import Forms, ops_marked
from aotpack.builder.quantization.quantize import quantize_graphs
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.files import Location
from aotpack.builder.source.pooling import Convert
from aotpack.builder.verify.calibrated import verify_calibrated
from aotpack.builder.verify.check import verify_package
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import Verification


def verify_against(
    package: Package, model: str, progress: Progress, lora: str | None = None
) -> Verification:
    with naming_failures(progress) as stages:
        return _verify(package, model, lora, stages)


def _verify(package: Package, model: str, lora: str | None, progress: Progress) -> Verification:
    manifest = package.manifest
    weights = manifest["weights"]
    backend = Backend(manifest["target"], weights, manifest["target_options"], progress)
    progress.stage("Reading the checkpoint")
    checkpoint = source_of(package, model, lora, progress)
    if (adapter := manifest["source"].get("adapter")) and not checkpoint.lora:
        raise VerificationError(
            f"{package.name} was built with the adapter {adapter['model']}. Give it as --lora."
        )
    built, given = manifest["source"]["architecture"], checkpoint.model_class.__name__
    if built != given:
        raise VerificationError(f"{package.name} was built from {built}, and {model} is {given}")
    if _is_calibrated(package):
        return verify_calibrated(package, backend.compiler.variants(package), checkpoint, progress)
    progress.stage("Exporting the model")
    graphs = quantized_graphs(checkpoint, weights, Forms.of(package), calibrating=False)
    # An older package's streams are not scaled, and it must be judged as it is.
    if "vision" in graphs and has_scaled_streams(package.json("graphs/vision.json")):
        scale_residual_streams(graphs["vision"])
    return verify_package(package, backend, checkpoint, graphs, progress)


def _is_calibrated(package: Package) -> bool:
    """A model that writes text goes by its format, since older packages lack the mark."""
    if "pooling" in package.manifest["model"]:
        return bool(ops_marked("calibrated", package))
    return package.manifest["weights"] == "int4" and not ops_marked("kept", package)


def source_of(
    package: Package, model: Location, lora: str | None = None, progress: Progress | None = None
) -> Checkpoint:
    """`model`, read as it was for this package."""
    source, pooling = package.manifest["source"], package.manifest["model"].get("pooling")
    revisions: dict[object, str | None] = {
        origin["model"]: origin["revision"] for origin in (source, source.get("adapter")) if origin
    }
    if revision := revisions.get(lora):
        lora = f"{lora}@{revision}"
    convert: Convert = "embed" if pooling and pooling["task"] == "embed" else None
    is_text = "vision" not in package.manifest["model"]
    return Checkpoint(model, revisions.get(model), convert, lora, progress, is_text)


def quantized_graphs(
    checkpoint: Checkpoint, weights: str, forms: Forms, calibrating: bool = True
) -> dict[str, Graph]:
    graphs = capture_programs(checkpoint)
    quantize_graphs(graphs, checkpoint, weights, Progress(), forms, calibrating)
    return graphs
