"""The decoder step: a batch of tokens in, the logits or hidden rows of some of them out."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from aotpack.builder import ops
from aotpack.builder.capture import attention, rotary
from aotpack.builder.capture.export import Call, capture
from aotpack.builder.graph import PAGING, STATE, Graph, Rows, Value
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.vision.adapter import Adapter

_LENGTH_WITHOUT_POSITIONS = 1 << 17  # such a model has no limit, and the engine needs one


def capture_decoder(checkpoint: Checkpoint, feature_width: int | None = None) -> Graph:
    """`feature_width` is that of a row of image features, for a model that takes them."""
    tokens = Rows("tokens")
    axes = rotary.position_axes(checkpoint.skeleton, takes_images=feature_width is not None)
    inputs = {
        "token_ids": Value(tokens, 1, "int32"),
        "positions": Value(
            tokens, axes, "int32", max_model_len(checkpoint.config.get_text_config())
        ),
        "output_rows": Value(Rows("outputs"), 1, "int32"),
        **PAGING,
        **STATE,
    }
    step: Call = _hidden_step if checkpoint.pooling else _step
    if feature_width is not None:
        assert checkpoint.vision
        inputs["image_features"] = Value(Rows("features"), feature_width)
        inputs["image_rows"] = Value(tokens, 1, "int32")
        if checkpoint.vision.two_way_layers():
            inputs["lookahead"] = Value(tokens, 1, "int32")
        with_images = _hidden_step_with_images if checkpoint.pooling else _step_with_images
        step = partial(with_images, checkpoint.vision)
    graph = capture("decoder", checkpoint, step, inputs)
    for node in graph.inputs:
        if node.name in STATE and not node.users:
            graph.erase_node(node)
    return graph


def _text_arguments(inputs: Mapping[str, Tensor]) -> dict[str, Any]:
    ids, positions = inputs["token_ids"][None, :, 0], inputs["positions"][None]
    # Of LongRoPE's two axes, one is zero.
    positions = positions.sum(dim=2) if positions.shape[2] == 2 else positions[..., 0]
    return {"input_ids": ids, "position_ids": positions, "use_cache": False}


def _step(model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    return [model(**_text_arguments(inputs), logits_to_keep=inputs["output_rows"][:, 0]).logits[0]]


def _hidden_step(model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    hidden = model.base_model(**_text_arguments(inputs)).last_hidden_state
    return [ops.select_rows(hidden[0], inputs["output_rows"])]


def _step_with_images(vision: Adapter, model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    (hidden,) = _hidden_step_with_images(vision, model, inputs)
    return [vision.logits(model, hidden)]


def _hidden_step_with_images(
    vision: Adapter, model: Any, inputs: Mapping[str, Tensor]
) -> list[Tensor]:
    """The model's own merging indexes by a mask, whose result has no fixed size."""
    ids, rows, decoder = inputs["token_ids"][:, 0], inputs["image_rows"], model.get_decoder()
    embeddings, arguments = vision.embed(model, ids)
    first, *deeper = inputs["image_features"].split(embeddings.shape[1], dim=1)
    if deeper:
        arguments["deepstack_visual_embeds"] = [ops.select_rows(x, rows) for x in deeper]
    if layers := vision.two_way_layers():
        arguments["attention_mask"] = attention.two_way_masks(decoder.config, ids.shape[0], layers)
    hidden = decoder(
        inputs_embeds=ops.replace_rows(embeddings, first, rows)[None],
        position_ids=inputs["positions"][None, :, 0],
        use_cache=False,
        **arguments,
    ).last_hidden_state
    return [ops.select_rows(hidden[0], inputs["output_rows"])]


def max_model_len(config: Any) -> int:
    """Dynamic RoPE changes its frequencies only past this length, so it is exact up to it."""
    length = getattr(config, "max_position_embeddings", None) or getattr(
        config, "max_seq_len", None
    )
    if not length:
        return _LENGTH_WITHOUT_POSITIONS
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Qwen's recipe adds YaRN to a config and leaves max_position_embeddings as it was.
        original = rope.get("original_max_position_embeddings") or length
        length = max(length, original * rope["factor"])
    return int(length)
