"""The shape of `manifest.json`. docs/package-format.md describes each field."""

from collections.abc import Iterable
from typing import Any, Literal, NotRequired, TypedDict

FORMAT_VERSION = 2  # the newest. A build writes `format_version_for` its model.
MANIFEST = "manifest.json"

VariantStatus = Literal["executed", "by proxy", "compiled only"]


class Origin(TypedDict):
    """A checkpoint or an adapter."""

    model: str
    revision: str | None
    license: NotRequired[str]  # as its model card names it
    documents: NotRequired[list[str]]  # the members that hold its model card and licence


class Source(Origin):
    architecture: str
    quantization: NotRequired[str]  # the method that the checkpoint came quantized with
    adapter: NotRequired[Origin]


class TensorSpec(TypedDict):
    """A matrix of `multiple` rows for each unit of the size that `rows` names."""

    name: str
    dtype: str
    rows: str
    multiple: int
    width: int | None


class ProgramSpec(TypedDict):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]


class VideoSpec(TypedDict):
    family: str
    placeholder: str  # what stands for a video in the rendered text
    token: str  # of each position that takes a row of its features
    token_id: int
    min_pixels: int | None  # of a frame
    max_pixels: int | None
    options: dict[str, Any]  # the build's fps, num_frames and max_video_pixels
    settings: dict[str, Any]  # the family's own, laid over those for images


class VisionSpec(TypedDict):
    family: str
    placeholder: str  # what the chat template writes for an image
    token_id: int  # of each position that takes a row of an image's features
    feature_width: int
    position_axes: int
    min_pixels: int | None
    max_pixels: int | None
    settings: dict[str, Any]  # the family's own
    video: NotRequired[VideoSpec]
    two_way_tokens: NotRequired[int]  # the most of an image, where they all attend to each other


class NamedPrompt(TypedDict):
    """What sentence-transformers puts before a text."""

    text: str
    pooled_from: int  # the first position that is pooled, counting any start token


class PoolingChat(TypedDict):
    """How an input to pool passes through the chat template."""

    wraps_texts: bool  # and not only inputs that have an image or a video
    variables: dict[str, Any]  # the template's, such as add_generation_prompt
    add_special_tokens: bool  # the tokenizer's own, around what the template gives


class PoolingSpec(TypedDict):
    """Hidden rows are pooled, then pass the `head` program if there is one, then `activation`."""

    task: Literal["embed", "classify"]
    method: Literal["cls", "last", "mean", "mean_sqrt_length", "weighted_mean", "max"]
    activation: Literal["none", "normalize", "sigmoid", "softmax"]
    width: int  # of the whole result
    labels: list[str]  # a classifier's
    prompts: NotRequired[dict[str, NamedPrompt]]
    default_prompt_name: NotRequired[str]  # only of a prompt that is not empty
    truncate_dim: NotRequired[int]  # the columns that stay after `activation`; under `width`
    matryoshka_dimensions: NotRequired[list[int]]  # the widths that the model was trained for
    chat: NotRequired[PoolingChat]


class CacheGroup(TypedDict):
    """Layers whose memory is managed together. Groups with pages draw on the same blocks."""

    kind: Literal["full", "window", "recurrent"]
    input: str  # the decoder's, which says where each request's memory is
    window: NotRequired[int]  # the most tokens that one attends to, itself included


class ModelSpec(TypedDict):
    vocab_size: int
    max_model_len: int
    long_context_after: int | None
    end_token_ids: list[int]
    sampling_defaults: dict[str, float]
    cache_groups: NotRequired[list[CacheGroup]]
    vision: NotRequired[VisionSpec]
    pooling: NotRequired[PoolingSpec]  # such a package does not generate


class Member(TypedDict):
    size: int
    xxh3: str


class VariantRecord(TypedDict):
    name: str
    status: VariantStatus
    limit: float
    compilation_error: NotRequired[float]
    ran_on: NotRequired[str]
    tower: NotRequired[dict[str, float]]  # the same check of it alone, on a large picture


class Sample(TypedDict):
    """Some columns of the source model's logits or hidden rows, given the rounded weights."""

    token_ids: list[int]
    columns: list[int]
    logits: list[list[float]]


class Loss(TypedDict):
    tokens: int
    kl_divergence: float
    top1_agreement: float


class Verification(TypedDict):
    verified: bool
    variants: list[VariantRecord]
    reference: NotRequired[str]
    measured_on: NotRequired[str]  # the variant that the loss is for
    tokens: NotRequired[int]
    kl_divergence: NotRequired[float]
    top1_agreement: NotRequired[float]
    cosine: NotRequired[float]  # an embedder's lowest, in place of the two above
    image: NotRequired[Loss]
    sample: NotRequired[Sample]


class Manifest(TypedDict):
    format_version: int
    producer: str
    source: Source
    target: str
    weights: str
    model: ModelSpec
    programs: dict[str, ProgramSpec]
    ops: dict[str, str]
    target_options: dict[str, str | int]
    target_settings: dict[str, Any]
    members: dict[str, Member]
    verification: Verification


def paged_groups(groups: Iterable[CacheGroup]) -> list[CacheGroup]:
    """Those that have a block table."""
    return [group for group in groups if group["kind"] != "recurrent"]


def two_way_tokens(model: ModelSpec) -> int:
    """0 if the decoder is causal throughout."""
    return model["vision"].get("two_way_tokens", 0) if "vision" in model else 0


def format_version_for(model: ModelSpec) -> int:
    """The oldest whose runtimes give this model's results, so that as many as can will read it."""
    pooling = model.get("pooling")
    if pooling and pooling.keys() & {"default_prompt_name", "truncate_dim", "chat"}:
        return 2
    if two_way_tokens(model):
        return 2
    return 2 if len(paged_groups(model.get("cache_groups", ()))) > 1 else 1


def default_name(manifest: Manifest) -> str:
    """What a client calls the model, unless the server is given another name."""
    source = manifest["source"]
    return source.get("adapter", source)["model"]
