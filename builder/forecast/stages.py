"""The stages of a build that come before its weights, for each of the target's formats."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from aotpack.builder.capture.model_spec import model_spec
from aotpack.builder.capture.programs import capture_programs
from aotpack.builder.forecast import sizes
from aotpack.builder.forecast.weightless import WeightlessCheckpoint
from aotpack.builder.graph import Graph, value_of
from aotpack.builder.lowering.backend import Backend
from aotpack.builder.progress import Progress, naming_failures
from aotpack.builder.quantization.calibration.calibrate import INT8_SHARE
from aotpack.builder.quantization.quantize import assign_formats
from aotpack.builder.source.caveats import caveats
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.pooling import Convert
from aotpack.builder.source.skeleton import make_on_meta
from aotpack.builder.source.text_settings import read_text_settings
from aotpack.builder.source.tokenizer import has_tokenizer
from aotpack.runtime.errors import AotpackError
from aotpack.runtime.inputs.images.family import PixelRange
from aotpack.runtime.package.manifest import paged_groups
from aotpack.runtime.targets import find_target


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """In bytes."""

    package: int
    weights: int
    cache_per_token: int
    state: int  # of the recurrent layers, for one request
    windows: tuple[int | None, ...]  # of each of the cache's equal groups, if it has one

    def memory(self, tokens: int) -> int:
        kept = sum(min(tokens, window or tokens) for window in self.windows)
        return self.weights + kept * self.cache_per_token // max(1, len(self.windows)) + self.state


@dataclass(frozen=True, kw_only=True)
class Forecast:
    name: str
    architecture: str
    max_model_len: int
    formats: dict[str, Footprint | AotpackError]  # at least one of which builds


def forecast(
    model: str | os.PathLike[str],
    *,
    target: str = "cpu",
    revision: str | None = None,
    lora: str | os.PathLike[str] | None = None,
    convert: Convert = None,
    language_model_only: bool = False,
    target_options: Mapping[str, str | int] | None = None,
    progress: Progress | None = None,
) -> Forecast:
    """Raises what a build would, if the model builds in no format."""
    with naming_failures(progress or Progress()) as stages:
        formats: dict[str, Footprint | AotpackError] = {}
        backends: dict[str, Backend] = {}
        offered = find_target(target).weight_formats
        for weights in offered:
            try:  # each would repeat the first one's warnings
                listener = Progress() if backends else stages
                backends[weights] = Backend(target, weights, target_options or {}, listener)
            except AotpackError as error:
                formats[weights] = error
        _raise_if_all_are_refused(formats, offered)

        stages.stage("Reading the checkpoint")
        checkpoint = WeightlessCheckpoint(
            model, revision, convert, lora, stages, language_model_only
        )
        if checkpoint.lora:  # which shows whether the adapter fits
            checkpoint.lora.load_onto(make_on_meta(checkpoint.model_class, checkpoint.config))
        for caveat in caveats(checkpoint):
            stages.warn(caveat)
        stages.stage("Exporting the model")
        graphs = capture_programs(checkpoint)
        length, tokenizer_bytes = _check_text_settings(checkpoint, graphs, stages)

        for weights, backend in backends.items():
            stages.stage(f"Checking {weights}")
            copies = {name: graph.clone() for name, graph in graphs.items()}
            try:
                backend.prepare(copies)
                formats[weights] = _footprint(
                    checkpoint, copies, backend, weights, tokenizer_bytes, length
                )
            except AotpackError as error:
                formats[weights] = error
        _raise_if_all_are_refused(formats, offered)
    return Forecast(
        name=" with ".join(x.name for x in (checkpoint.files, checkpoint.lora) if x),
        architecture=checkpoint.model_class.__name__,
        max_model_len=length,
        formats={weights: formats[weights] for weights in offered},
    )


def _raise_if_all_are_refused(
    formats: Mapping[str, Footprint | AotpackError], offered: tuple[str, ...]
) -> None:
    """With the last one's reason: the narrowest format is the nearest to fitting."""
    errors = [x for weights in offered if isinstance(x := formats.get(weights), AotpackError)]
    if len(errors) == len(offered):
        raise errors[-1]


def _check_text_settings(
    checkpoint: Checkpoint, graphs: Mapping[str, Graph], progress: Progress
) -> tuple[int, int]:
    """Gives the longest context, and the tokenizer's size."""
    if not has_tokenizer(checkpoint.files.folder):
        progress.warn(
            "There is no tokenizer, which a build needs. It, the chat template and the generation "
            "settings were not checked."
        )
        return _most_positions(graphs), 0
    text = read_text_settings(checkpoint)
    spec = model_spec(checkpoint, graphs, text, PixelRange(None, None))
    return spec["max_model_len"], len(text.tokenizer.to_str().encode())


def _most_positions(graphs: Mapping[str, Graph]) -> int:
    body = next(iter(graphs.values()))
    (limit,) = (value_of(node).limit for node in body.inputs if node.name == "positions")
    assert limit
    return limit


def _footprint(
    checkpoint: Checkpoint,
    graphs: Mapping[str, Graph],
    backend: Backend,
    weights: str,
    tokenizer_bytes: int,
    max_model_len: int,
) -> Footprint:
    assign_formats(graphs, checkpoint, weights)
    backend.forms.apply(graphs)
    widened = INT8_SHARE if weights == "int4" else 0
    size = sizes.weight_bytes(graphs, widened)
    _, groups = backend.split_cache(graphs, max_model_len)
    return Footprint(
        package=size + tokenizer_bytes,
        weights=size,
        cache_per_token=sizes.cache_bytes_per_token(graphs, backend, weights),
        state=sizes.state_bytes(graphs),
        windows=tuple(group.get("window") for group in paged_groups(groups)),
    )
