"""What the manifest tells the runtime about the model."""

from collections.abc import Mapping
from typing import Any

from aotpack.builder.capture import rotary
from aotpack.builder.capture.decoder import max_model_len
from aotpack.builder.capture.encoder import position_range
from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.graph import Graph, width_of
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_settings import TextSettings
from aotpack.builder.source.vision.video import read_video_spec
from aotpack.runtime.errors import OptionError
from aotpack.runtime.inputs.images.family import PixelRange
from aotpack.runtime.inputs.images.settings import overridden
from aotpack.runtime.package.manifest import ModelSpec, NamedPrompt, PoolingSpec, VisionSpec
from aotpack.runtime.params.video import VIDEO_FLAGS, VideoOptions

_MODELS_OWN = VideoOptions()


def model_spec(
    checkpoint: Checkpoint,
    graphs: Mapping[str, Graph],
    text: TextSettings,
    pixels: PixelRange,
    video: VideoOptions = _MODELS_OWN,
) -> ModelSpec:
    config = checkpoint.config.get_text_config()
    body = next(iter(graphs.values()))
    spec = ModelSpec(
        vocab_size=config.vocab_size if checkpoint.pooling else width_of(body.outputs[0]),
        max_model_len=_usable_length(checkpoint),
        long_context_after=rotary.long_context_after(config),
        end_token_ids=text.end_token_ids,
        sampling_defaults=text.sampling_defaults,
    )
    if checkpoint.pooling:
        spec["pooling"] = _pooling_spec(checkpoint, graphs.get("head", body), text)
    if checkpoint.vision:
        spec["vision"] = _vision_spec(checkpoint, graphs["vision"], text, pixels, video)
    elif any(pixels):
        raise OptionError("--min-pixels and --max-pixels are for a model that takes images")
    if any(video) and "video" not in spec.get("vision", ()):
        raise OptionError(f"{VIDEO_FLAGS} are for a model that takes video")
    return spec


def _usable_length(checkpoint: Checkpoint) -> int:
    if checkpoint.is_encoder:
        _, length = position_range(checkpoint.skeleton.base_model)
    else:
        length = max_model_len(checkpoint.config.get_text_config())
    if pooling := checkpoint.pooling:
        return int(min(length, pooling.max_length or checkpoint.tokenizer.model_max_length))
    return length


def _pooling_spec(checkpoint: Checkpoint, last: Graph, text: TextSettings) -> PoolingSpec:
    pooling, config = checkpoint.pooling, checkpoint.config
    assert pooling
    width, classifies = width_of(last.outputs[0]), pooling.task == "classify"
    if classifies and pooling.method == "last" and not pooling.score_tokens:
        padding = getattr(config, "pad_token_id", None)
        if text.tokenizer.encode("a").ids[-1] == padding:
            raise UnsupportedModelError(
                f"its tokenizer ends each text with the pad_token_id ({padding}), so that "
                "transformers classifies by another token than the last"
            )
    labels: Any = config.id2label
    spec = PoolingSpec(
        task=pooling.task,
        method=pooling.method,
        activation=pooling.activation,
        width=width,
        labels=[str(labels.get(index, index)) for index in range(width) if classifies],
    )
    if text.pooling_chat:
        spec["chat"] = text.pooling_chat
    if pooling.prompts:
        spec["prompts"] = {
            name: NamedPrompt(text=prompt, pooled_from=_pooled_from(checkpoint, text, prompt))
            for name, prompt in pooling.prompts.items()
        }
    if pooling.default_prompt_name is not None and pooling.default_prompt:
        _refuse_full_context(checkpoint, len(text.tokenizer.encode(pooling.default_prompt)))
        spec["default_prompt_name"] = pooling.default_prompt_name
    if pooling.truncate_dim and pooling.truncate_dim < width:
        spec["truncate_dim"] = pooling.truncate_dim
    if not classifies and (trained := getattr(config, "matryoshka_dimensions", None)):
        if not isinstance(trained, list) or not all(type(size) is int for size in trained):
            raise BuildError(f"matryoshka_dimensions must list whole numbers, not {trained!r}")
        spec["matryoshka_dimensions"] = trained
    return spec


def _pooled_from(checkpoint: Checkpoint, text: TextSettings, prompt: str) -> int:
    """sentence-transformers counts the prompt alone, though its end may merge with a text."""
    assert checkpoint.pooling
    if checkpoint.pooling.include_prompt or not prompt:
        return 0
    ids = text.tokenizer.encode(prompt).ids
    return len(ids) - (bool(ids) and ids[-1] in checkpoint.tokenizer.all_special_ids)


def _refuse_full_context(checkpoint: Checkpoint, prompt_tokens: int) -> None:
    if prompt_tokens >= (length := _usable_length(checkpoint)):
        raise BuildError(
            f"the default prompt has {prompt_tokens} tokens, and the model takes {length}, which "
            "leaves no room for a text"
        )


def _vision_spec(
    checkpoint: Checkpoint,
    tower: Graph,
    text: TextSettings,
    pixels: PixelRange,
    video: VideoOptions,
) -> VisionSpec:
    vision = checkpoint.vision
    assert vision
    token_id = checkpoint.config.image_token_id
    placeholder = text.tokenizer.id_to_token(token_id)
    if placeholder is None:
        raise BuildError(f"the tokenizer has no token {token_id}, which is the image_token_id")
    least, most = overridden(vision.pixel_range(), *pixels)
    marks = vision.marks(checkpoint.tokenizer)
    spec = VisionSpec(
        family=vision.family,
        placeholder=marks.get("placeholder", placeholder),
        token_id=token_id,
        feature_width=sum(map(width_of, tower.outputs)),
        position_axes=rotary.position_axes(checkpoint.skeleton, takes_images=True),
        min_pixels=least,
        max_pixels=most,
        settings=vision.settings() | marks,
    )
    if vision.two_way_layers():
        spec["two_way_tokens"] = vision.two_way_tokens()
    folder = checkpoint.files.folder
    if clips := read_video_spec(folder, checkpoint.config, text.tokenizer.token_to_id):
        of_frames = overridden(PixelRange(clips["min_pixels"], clips["max_pixels"]), *pixels)
        clips["min_pixels"], clips["max_pixels"] = of_frames
        clips["options"] = _MODELS_OWN.overridden(*video)._asdict()
        spec["video"] = clips
    return spec
