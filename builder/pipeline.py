"""A build, stage by stage."""

import os
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from aotpack.builder.capture.model_spec import model_spec
from aotpack.builder.capture.programs import capture_programs
from aotpack.builder.errors import BuildError
from aotpack.builder.lowering.backend import Backend
from aotpack.builder.package_writer import PackageWriter, writing
from aotpack.builder.passes.dump import dump_graph, dumping
from aotpack.builder.progress import Progress, naming_failures
from aotpack.builder.quantization.quantize import quantize_graphs
from aotpack.builder.source.caveats import caveats
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.documents import describe_source
from aotpack.builder.source.pooling import Convert
from aotpack.builder.source.text_settings import read_text_settings
from aotpack.builder.verify.check import unverified, verify_package
from aotpack.runtime.inputs.images.family import PixelRange
from aotpack.runtime.inputs.images.settings import MODEST_PIXELS
from aotpack.runtime.inputs.prompts import CHAT, TOKENIZER
from aotpack.runtime.package.manifest import Manifest, format_version_for
from aotpack.runtime.params.video import VideoOptions

_PHONE_PHOTO_PIXELS = 4032 * 3024


def build(
    model: str | os.PathLike[str],
    *,
    target: str = "cpu",
    weights: str = "int8",
    output: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    lora: str | os.PathLike[str] | None = None,
    convert: Convert = None,
    language_model_only: bool = False,
    target_options: Mapping[str, str | int] | None = None,
    min_pixels: int | None = None,
    max_pixels: int | None = None,
    fps: float | None = None,
    num_frames: int | None = None,
    max_video_pixels: int | None = None,
    verify: bool = True,
    progress: Progress | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Path:
    """Compiles a hub id, a folder or a GGUF file into one package, and returns the package's path.

    `model` may be a peft adapter, which names its base, or else `lora` gives an adapter for it.
    `convert="embed"` makes an embedder of a model that was saved for another task.
    `language_model_only` leaves out any tower. `dump` names a folder that gets each graph after
    each stage, and the generated code.
    """
    if os.fspath(output or "").endswith(os.sep):  # which a Path would drop
        raise BuildError(f"cannot write {output}: it names a folder")
    with naming_failures(progress or Progress()) as stages, dumping(dump):
        backend = Backend(target, weights, target_options or {}, stages)
        stages.stage("Reading the checkpoint")
        checkpoint = Checkpoint(model, revision, convert, lora, stages, language_model_only)
        for caveat in caveats(checkpoint):
            stages.warn(caveat)
        name = (checkpoint.lora or checkpoint.files).name.rpartition("/")[2].removesuffix(".gguf")
        path = Path(output or Path("artifacts", f"{name}-{target}.pkg"))
        with writing(path) as writer:
            pixels = PixelRange(min_pixels, max_pixels)
            video = VideoOptions(fps, num_frames, max_video_pixels)
            _compile(checkpoint, backend, weights, pixels, video, verify, writer, stages)
    return path


def _compile(
    checkpoint: Checkpoint,
    backend: Backend,
    weights: str,
    pixels: PixelRange,
    video: VideoOptions,
    verify: bool,
    writer: PackageWriter,
    progress: Progress,
) -> None:
    compiler = backend.compiler
    text = read_text_settings(checkpoint)
    source, documents = describe_source(checkpoint)
    progress.stage("Exporting the model")
    graphs = capture_programs(checkpoint)
    implementations = backend.prepare(graphs)
    spec = model_spec(checkpoint, graphs, text, pixels, video)
    if "vision" in spec and not pixels.max_pixels:
        _warn_of_large_images(spec["vision"]["max_pixels"], progress)

    progress.stage("Fetching the weights")
    quantize_graphs(graphs, checkpoint, weights, progress, backend.forms)
    if unused := checkpoint.base_tensors.unused:
        progress.warn(f"config.json has no place for {len(unused)} tensors, such as {unused[0]}.")
    writer.add(TOKENIZER, text.tokenizer.to_str().encode())
    writer.add_json(CHAT, text.chat)
    for member, content in documents.items():
        writer.add(member, content)
    compiled, groups = backend.split_cache(graphs, spec["max_model_len"])
    if groups:
        spec["cache_groups"] = groups
    for program, graph in compiled.items():
        dump_graph(program, "quantize", graph)
        writer.add_json(f"graphs/{program}.json", graph.to_json())
    manifest = Manifest(
        format_version=format_version_for(spec),
        producer=f"aotpack {version('aotpack')}",
        source=source,
        target=backend.target.name,
        weights=weights,
        model=spec,
        programs={program: graph.signature() for program, graph in compiled.items()},
        ops=implementations,
        target_options=backend.options,
        target_settings=compiler.compile(compiled, writer, progress),
        members=writer.members,
        verification={"verified": False, "variants": []},
    )
    if finish := getattr(compiler, "finish", None):
        finish(writer.preview(manifest), writer)

    package = writer.preview(manifest)
    manifest["verification"] = (
        verify_package(package, backend, checkpoint, graphs, progress)
        if verify
        else unverified(package, compiler.variants(package))
    )
    writer.add_manifest(manifest)


def _warn_of_large_images(max_pixels: int | None, progress: Progress) -> None:
    if max_pixels and max_pixels >= _PHONE_PHOTO_PIXELS:
        progress.warn(
            f"The model's own max_pixels ({max_pixels}) keeps a phone photo at full size, which is "
            f"slow. To shrink images, build or run with --max-pixels {MODEST_PIXELS}."
        )
