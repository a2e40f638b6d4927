"""The substitutes for attention and its masks. Each leaves one op, which rules/scores.py reads."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from aotpack.builder.errors import UnsupportedModelError

IMPLEMENTATION = "aotpack"
# "flash" in the name selects the branch of a vision tower that passes sequence bounds.
WITH_BOUNDS = "aotpack_flash"

_MASK_OVERLAYS = ("or_mask_function", "and_mask_function", "block_sequence_ids")
# Arguments that change the result in a way that no op expresses.
_UNSUPPORTED = {
    "head_mask": "masks whole heads",
    "alibi": "takes ALiBi in a form of its own",
    "indices": "is sparse: an indexer picks the keys that each token sees",
    "block_indices": "is sparse: an indexer picks the keys that each token sees",
}


class Mask(NamedTuple):
    """The mask, and no attribute, is what makes a layer slide. 0 is no window, or no chunks."""

    causal: bool
    window: int
    chunk: int
    two_way: bool = False  # an image's tokens see all of it. In plain text that changes nothing.

    def visible(self, length: int) -> Tensor:
        keys = torch.arange(length)
        queries, chunk = keys[:, None], self.chunk or length
        is_near = (queries - keys).abs() < (self.window or length)
        return (
            is_near & (queries // chunk == keys // chunk) & ((keys <= queries) | (not self.causal))
        )


@torch.library.custom_op("aotpack_capture::mask", mutates_args=())
def _mask(length: int, causal: bool, window: int, chunk: int, two_way: bool = False) -> Tensor:
    visible = Mask(causal, window, chunk).visible(length)
    return torch.where(visible, 0.0, torch.finfo(torch.float32).min)[None, None]


@torch.library.custom_op("aotpack_capture::attend", mutates_args=())
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    bounds: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    raise NotImplementedError("it is only traced")


_mask.register_fake(lambda length, *_: torch.empty(1, 1, length, length))
_attend.register_fake(lambda q, k, v, *_: q.new_empty(1, q.shape[2], q.shape[1], v.shape[3]))
MASK, ATTEND = torch.ops.aotpack_capture.mask.default, torch.ops.aotpack_capture.attend.default


def causal_mask(config: Any, inputs_embeds: Tensor, *_: Any, kind: str, **options: Any) -> Any:
    _refuse_other_than_causal(config)
    _refuse_overlays(options, "causal")
    window = (config.sliding_window or 0) if kind == "sliding" else 0
    chunk = (config.attention_chunk_size or 0) if kind == "chunked" else 0
    return _mask(inputs_embeds.shape[1], True, window, chunk)


def two_way_masks(config: Any, length: int, two_way_layers: Container[str]) -> dict[str, Any]:
    """By layer type, as a decoder takes them ready-made."""
    _refuse_other_than_causal(config)
    windows = {"full_attention": 0, "sliding_attention": config.sliding_window or 0}
    return {
        kind: _mask(length, True, window, 0, kind in two_way_layers)
        for kind, window in windows.items()
    }


def bidirectional_mask(
    config: Any, inputs_embeds: Tensor, *_: Any, kind: str, **options: Any
) -> Any:
    _refuse_overlays(options, "bidirectional")
    if kind != "sliding":
        return None
    return _mask(inputs_embeds.shape[1], False, config.sliding_window + 1, 0)


def _refuse_other_than_causal(config: Any) -> None:
    if not getattr(config, "is_causal", True):
        raise UnsupportedModelError("its attention is not causal (is_causal)")


def _refuse_overlays(options: dict[str, Any], kind: str) -> None:
    for name in _MASK_OVERLAYS:
        if options.get(name) is not None:
            raise UnsupportedModelError(f"its attention mask is not plainly {kind} ({name})")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head_dim], and gives [1, tokens, heads, head_dim]."""
    for name, reason in _UNSUPPORTED.items():
        if options.get(name) is not None:
            raise UnsupportedModelError(f"its attention {reason} (`{name}`)")
    sinks = options["s_aux"] if options.get("s_aux") is not None else options.get("sinks")
    extras = (options.get("position_bias"), sinks, options.get("cu_seq_lens_q"))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return _attend(query, key, value, attention_mask, *extras, scale, softcap or 0.0), None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionInterface.register(WITH_BOUNDS, _attention)
