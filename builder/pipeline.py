"""A build, from start to finish."""

import os
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from aotpack.builder.capture.model_spec import model_spec
from aotpack.builder.capture.programs import capture_programs
from aotpack.builder.errors import BuildError, VerificationError
from aotpack.builder.graph import Graph
from aotpack.builder.lowering.backend import Backend
from aotpack.builder.package_writer import PackageWriter, writing
from aotpack.builder.passes.dump import dump_graph, dumping
from aotpack.builder.passes.residual_streams import has_scaled_streams, scale_residual_streams
from aotpack.builder.progress import Progress, naming_failures
from aotpack.builder.quantization.quantize import has_centered_int4, is_calibrated, quantize_graphs
from aotpack.builder.source.caveats import caveats
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.pooling import Convert
from aotpack.builder.source.text_settings import read_text_settings
from aotpack.builder.verify.calibrated import verify_calibrated
from aotpack.builder.verify.check import unverified, verify_package
from aotpack.runtime.inputs.images.family import PixelRange
from aotpack.runtime.inputs.images.prompts import MODEST_PIXELS
from aotpack.runtime.inputs.prompts import CHAT, TOKENIZER
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import FORMAT_VERSION, Manifest, Verification

_PHONE_PHOTO_PIXELS = 4032 * 3024


def build(
    model: str | os.PathLike[str],
    *,
    target: str = "cpu",
    weights: str = "int8",
    output: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    convert: Convert = None,
    target_options: Mapping[str, str | int] | None = None,
    min_pixels: int | None = None,
    max_pixels: int | None = None,
    verify: bool = True,
    progress: Progress | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Path:
    """Compiles a hub id or a folder into one package, and returns the package's path.

    `convert="embed"` makes an embedder of a model that was saved for another task. `dump` names a
    folder that gets each graph after each stage, and the generated code.
    """
    if os.fspath(output or "").endswith(os.sep):  # which a Path would drop
        raise BuildError(f"cannot write {output}: it names a folder")
    with naming_failures(progress or Progress()) as stages, dumping(dump):
        backend = Backend(target, weights, target_options or {}, stages)
        stages.stage("Reading the checkpoint")
        checkpoint = Checkpoint(model, revision, convert)
        for caveat in caveats(checkpoint):
            stages.warn(caveat)
        name = checkpoint.files.name.rpartition("/")[2]
        path = Path(output or Path("artifacts", f"{name}-{target}.pkg"))
        with writing(path) as writer:
            pixels = PixelRange(min_pixels, max_pixels)
            _compile(checkpoint, backend, weights, pixels, verify, writer, stages)
    return path


def _compile(
    checkpoint: Checkpoint,
    backend: Backend,
    weights: str,
    pixels: PixelRange,
    verify: bool,
    writer: PackageWriter,
    progress: Progress,
) -> None:
    compiler = backend.compiler
    text = read_text_settings(checkpoint)
    progress.stage("Exporting the model")
    graphs = capture_programs(checkpoint)
    implementations = backend.prepare(graphs)
    spec = model_spec(checkpoint, graphs, text, pixels)
    if "vision" in spec and not pixels.max_pixels:
        _warn_of_large_images(spec["vision"]["max_pixels"], progress)

    progress.stage("Fetching the weights")
    quantize_graphs(graphs, checkpoint, weights, progress, backend.centered_int4)
    if unused := checkpoint.tensors.unused:
        progress.warn(f"config.json has no place for {len(unused)} tensors, such as {unused[0]}.")
    writer.add(TOKENIZER, text.tokenizer.to_str().encode())
    writer.add_json(CHAT, text.chat)
    for program, graph in graphs.items():
        dump_graph(program, "quantize", graph)
        writer.add_json(f"graphs/{program}.json", graph.to_json())
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        producer=f"aotpack {version('aotpack')}",
        source={
            "model": checkpoint.files.name,
            "revision": checkpoint.files.revision,
            "architecture": checkpoint.model_class.__name__,
        },
        target=backend.target.name,
        weights=weights,
        model=spec,
        programs={program: graph.signature() for program, graph in graphs.items()},
        ops=implementations,
        target_options=backend.options,
        target_settings=compiler.compile(graphs, writer, progress),
        members=writer.members,
        verification={"verified": False, "variants": []},
    )

    package = writer.preview(manifest)
    manifest["verification"] = (
        _verify(package, backend, checkpoint, graphs, progress)
        if verify
        else unverified(package, compiler.variants(package))
    )
    writer.add_manifest(manifest)


def _verify(
    package: Package,
    backend: Backend,
    checkpoint: Checkpoint,
    graphs: Mapping[str, Graph],
    progress: Progress,
) -> Verification:
    variants, narrow = backend.compiler.variants(package), backend.float16_activations
    return verify_package(
        package, variants, checkpoint, graphs, progress, float16_activations=narrow
    )


def _warn_of_large_images(max_pixels: int | None, progress: Progress) -> None:
    if max_pixels and max_pixels >= _PHONE_PHOTO_PIXELS:
        progress.warn(
            f"The model's own max_pixels ({max_pixels}) keeps a phone photo at full size, which is "
            f"slow. To shrink images, build or run with --max-pixels {MODEST_PIXELS}."
        )


def verify_against(package: Package, model: str, progress: Progress) -> Verification:
    """Repeats the build's verification on this host."""
    with naming_failures(progress) as stages:
        return _verify_again(package, model, stages)


def _verify_again(package: Package, model: str, progress: Progress) -> Verification:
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
    return _verify(package, backend, checkpoint, graphs, progress)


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
