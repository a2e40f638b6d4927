"""What the manifest tells the runtime about the model."""

from collections.abc import Mapping

from aotpack.builder.capture import rotary
from aotpack.builder.capture.decoder import max_model_len
from aotpack.builder.errors import BuildError
from aotpack.builder.graph import Graph, width_of
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_settings import TextSettings
from aotpack.runtime.errors import OptionError
from aotpack.runtime.images.family import PixelRange
from aotpack.runtime.images.prompts import overridden
from aotpack.runtime.manifest import ModelSpec, VisionSpec


def model_spec(
    checkpoint: Checkpoint, graphs: Mapping[str, Graph], text: TextSettings, pixels: PixelRange
) -> ModelSpec:
    config = checkpoint.config.get_text_config()
    spec = ModelSpec(
        vocab_size=width_of(graphs["decoder"].outputs[0]),
        max_model_len=max_model_len(config),
        long_context_after=rotary.long_context_after(config),
        end_token_ids=text.end_token_ids,
        sampling_defaults=text.sampling_defaults,
    )
    if not (vision := checkpoint.vision):
        if any(pixels):
            raise OptionError("--min-pixels and --max-pixels are for a model that takes images")
        return spec
    token_id = checkpoint.config.image_token_id
    placeholder = text.tokenizer.id_to_token(token_id)
    if placeholder is None:
        raise BuildError(f"the tokenizer has no token {token_id}, which is the image_token_id")
    pixels = overridden(vision.pixel_range(), *pixels)
    spec["vision"] = VisionSpec(
        family=vision.family,
        placeholder=placeholder,
        token_id=token_id,
        feature_width=sum(map(width_of, graphs["vision"].outputs)),
        position_axes=rotary.position_axes(checkpoint.skeleton.get_decoder()),
        min_pixels=pixels.min_pixels,
        max_pixels=pixels.max_pixels,
        settings=vision.settings(),
    )
    return spec
