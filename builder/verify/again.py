"""Verifies a finished package again, by repeating the stages of its build that round weights."""

import os

from aotpack.builder.capture.programs import capture_programs
from aotpack.builder.errors import VerificationError
from aotpack.builder.graph import Graph
from aotpack.builder.lowering.backend import Backend
from aotpack.builder.passes.residual_streams import has_scaled_streams, scale_residual_streams
from aotpack.builder.progress import Progress, naming_failures
from aotpack.builder.quantization.quantize import has_centered_int4, is_calibrated, quantize_graphs
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.verify.calibrated import verify_calibrated
from aotpack.builder.verify.check import verify_package
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import Verification


def verify_against(package: Package, model: str, progress: Progress) -> Verification:
    with naming_failures(progress) as stages:
        return _verify(package, model, stages)


def _verify(package: Package, model: str, progress: Progress) -> Verification:
    manifest = package.manifest
    weights = manifest["weights"]
    backend = Backend(manifest["target"], weights, manifest["target_options"], progress)
    progress.stage("Reading the checkpoint")
    checkpoint = source_of(package, model)
    built, given = manifest["source"]["architecture"], checkpoint.model_class.__name__
    if built != given:
        raise VerificationError(f"{package.name} was built from {built}, and {model} is {given}")
    if is_calibrated(checkpoint, weights):
        return verify_calibrated(package, backend.compiler.variants(package), checkpoint, progress)
    progress.stage("Exporting the model")
    graphs = quantized_graphs(checkpoint, weights, has_centered_int4(package))
    # An older package's streams are not scaled, and it must be judged as it is.
    if "vision" in graphs and has_scaled_streams(package.json("graphs/vision.json")):
        scale_residual_streams(graphs["vision"])
    return verify_package(package, backend, checkpoint, graphs, progress)


def source_of(package: Package, model: str | os.PathLike[str]) -> Checkpoint:
    """`model`, read as it was for this package."""
    source, pooling = package.manifest["source"], package.manifest["model"].get("pooling")
    revision = source["revision"] if model == source["model"] else None
    return Checkpoint(model, revision, "embed" if pooling and pooling["task"] == "embed" else None)


def quantized_graphs(
    checkpoint: Checkpoint, weights: str, centered_int4: bool = False
) -> dict[str, Graph]:
    graphs = capture_programs(checkpoint)
    quantize_graphs(graphs, checkpoint, weights, Progress(), centered_int4)
    return graphs
