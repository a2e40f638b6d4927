"""A build, from start to finish."""

import os
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from aotpack.builder import passes
from aotpack.builder.backend import Backend
from aotpack.builder.capture import rotary
from aotpack.builder.capture.decoder import capture_decoder, max_model_len
from aotpack.builder.graph import Graph, width_of
from aotpack.builder.package_writer import writing
from aotpack.builder.progress import Progress
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_settings import TextSettings, read_text_settings
from aotpack.builder.verify.check import unverified, verify_package
from aotpack.runtime.manifest import FORMAT_VERSION, Manifest, ModelSpec, Verification
from aotpack.runtime.package import Package
from aotpack.runtime.prompts import CHAT, TOKENIZER


def build(
    model: str | os.PathLike[str],
    *,
    target: str = "cpu",
    weights: str = "int8",
    output: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    target_options: Mapping[str, str | int] | None = None,
    verify: bool = True,
    progress: Progress | None = None,
) -> Path:
    """Compiles a hub id or a folder into one package, and returns the package's path."""
    progress = progress or Progress()
    backend = Backend(target, weights, target_options or {}, progress)
    compiler = backend.compiler
    progress.stage("Reading the checkpoint")
    checkpoint = Checkpoint(model, revision)
    name = checkpoint.files.name.rpartition("/")[2]
    path = Path(output or Path("artifacts", f"{name}-{target}.pkg"))

    with writing(path) as writer:
        progress.stage("Exporting the model")
        graphs = _capture(checkpoint)
        implementations = backend.prepare(graphs)
        text = read_text_settings(checkpoint.files.folder, checkpoint.config)

        progress.stage("Fetching the weights")
        _quantize(graphs, checkpoint, weights)
        writer.add(TOKENIZER, text.tokenizer.to_str().encode())
        writer.add_json(CHAT, text.chat)
        for program, graph in graphs.items():
            writer.add_json(f"graphs/{program}.json", graph.to_json())
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            producer=f"aotpack {version('aotpack')}",
            source={
                "model": checkpoint.files.name,
                "revision": checkpoint.files.revision,
                "architecture": checkpoint.model_class.__name__,
            },
            target=target,
            weights=weights,
            model=_model_spec(checkpoint, graphs["decoder"], text),
            programs={program: graph.signature() for program, graph in graphs.items()},
            ops=implementations,
            target_options=backend.options,
            target_settings=compiler.compile(graphs, writer, progress),
            members=writer.members,
            verification=unverified([]),
        )

        package = writer.preview(manifest)
        variants = compiler.variants(package)
        manifest["verification"] = (
            verify_package(package, variants, checkpoint, graphs, progress)
            if verify
            else unverified(variants)
        )
        writer.add_manifest(manifest)
    return path


def verify_against(package: Package, model: str, progress: Progress) -> Verification:
    """Repeats the build's verification on this host."""
    manifest = package.manifest
    source, weights = manifest["source"], manifest["weights"]
    compiler = Backend(manifest["target"], weights, manifest["target_options"], progress).compiler
    progress.stage("Reading the checkpoint")
    checkpoint = Checkpoint(model, source["revision"] if model == source["model"] else None)
    progress.stage("Exporting the model")
    graphs = _capture(checkpoint)
    _quantize(graphs, checkpoint, weights)
    return verify_package(package, compiler.variants(package), checkpoint, graphs, progress)


def _capture(checkpoint: Checkpoint) -> dict[str, Graph]:
    graphs = {"decoder": capture_decoder(checkpoint)}
    for graph in graphs.values():
        passes.simplify(graph)
    return graphs


def _quantize(graphs: Mapping[str, Graph], checkpoint: Checkpoint, weights: str) -> None:
    for graph in graphs.values():
        passes.quantize(graph, weights, checkpoint.original)


def _model_spec(checkpoint: Checkpoint, decoder: Graph, text: TextSettings) -> ModelSpec:
    config = checkpoint.config.get_text_config()
    return ModelSpec(
        vocab_size=width_of(decoder.outputs[0]),
        max_model_len=max_model_len(config),
        long_context_after=rotary.long_context_after(config),
        end_token_ids=text.end_token_ids,
        sampling_defaults=text.sampling_defaults,
    )
