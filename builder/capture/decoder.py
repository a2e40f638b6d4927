"""The decoder step: a batch of tokens in, the logits of some of them out."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from aotpack.builder.capture import rotary
from aotpack.builder.capture.export import capture
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import PAGING, Graph, Rows, Value
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.skeleton import SUPPORTED


def capture_decoder(checkpoint: Checkpoint) -> Graph:
    config = checkpoint.config.get_text_config()
    tokens = Rows("tokens")
    inputs = {
        "token_ids": Value(tokens, 1, "int32"),
        "positions": Value(tokens, rotary.position_axes(config), "int32", max_model_len(config)),
        "output_rows": Value(Rows("outputs"), 1, "int32"),
        **PAGING,
    }
    return capture(checkpoint, _step, inputs)


def _step(model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    output = model(
        input_ids=inputs["token_ids"][None, :, 0],
        position_ids=inputs["positions"][None, :, 0],
        logits_to_keep=inputs["output_rows"][:, 0],
        use_cache=False,
    )
    return [output.logits[0]]


def max_model_len(config: Any) -> int:
    """Dynamic RoPE changes its frequencies only past this length, so it is exact up to it."""
    length = getattr(config, "max_position_embeddings", None)
    if not length:
        raise UnsupportedModelError(
            f"cannot compile model_type {config.model_type!r}: it has no "
            f"max_position_embeddings. {SUPPORTED}"
        )
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Qwen's recipe adds YaRN to a config and leaves max_position_embeddings as it was.
        original = rope.get("original_max_position_embeddings") or length
        length = max(length, original * rope["factor"])
    return int(length)
