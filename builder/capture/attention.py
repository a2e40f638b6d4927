"""The substitutes for attention and its masks."""

from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor, nn

from aotpack.builder import ops
from aotpack.builder.capture import step_inputs
from aotpack.builder.errors import UnsupportedModelError

# "flash" in the name selects the branch of a vision tower that passes sequence bounds.
IMPLEMENTATION = "aotpack_flash"

_MASK_OVERLAYS = ("or_mask_function", "and_mask_function", "block_sequence_ids")
# Arguments that change the result in a way that no op expresses.
_UNSUPPORTED = ("s_aux", "sinks", "position_bias", "head_mask", "alibi", "indices")


@dataclass(frozen=True)
class CausalMask:
    """Stands in for a mask. The mask, and no attribute, is what makes a layer slide."""

    window: int


def causal_mask(config: Any, *_: Any, sliding: bool, **options: Any) -> CausalMask:
    if not getattr(config, "is_causal", True):
        raise UnsupportedModelError("its attention is not causal (is_causal)")
    _refuse_overlays(options, "causal")
    return CausalMask((config.sliding_window or 0) if sliding else 0)


def bidirectional_mask(*_: Any, sliding: bool, **options: Any) -> None:
    if sliding:
        raise UnsupportedModelError("its attention is not causal, and has a sliding window")
    _refuse_overlays(options, "bidirectional")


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
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise UnsupportedModelError(f"its attention takes `{name}`")
    head_dim = query.shape[-1]
    if value.shape[-1] != head_dim:
        raise UnsupportedModelError("its values and its keys differ in width")
    step, rows = step_inputs.current(), [to_rows(x) for x in (query, key, value)]
    scale = head_dim**-0.5 if scaling is None else scaling
    if isinstance(attention_mask, CausalMask):
        paging = [
            step.tensors[n] for n in ("cache", "query_starts", "context_lengths", "block_table")
        ]
        layer, window = step.attention_layers, attention_mask.window
        result = ops.paged_attention(*rows, *paging, layer, head_dim, scale, window, softcap or 0.0)
        step.attention_layers += 1
    elif "cu_seqlens" in step.tensors and attention_mask is None and not softcap:
        bounds = options.get("cu_seq_lens_q", step.tensors["cu_seqlens"])
        result = ops.mm_encoder_attention(*rows, bounds.reshape(-1, 1), head_dim, scale)
    else:
        raise UnsupportedModelError("its attention mask is neither causal nor a sliding window")
    return result.unflatten(1, (-1, head_dim))[None], None


def to_rows(heads: Tensor) -> Tensor:
    """From [1, heads, tokens, head_dim] to [tokens, width]."""
    return heads[0].transpose(0, 1).flatten(1)


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
