"""The substitutes for rotary embeddings: the module that makes the angles, and the rotation."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from aotpack.builder import ops
from aotpack.builder.capture import step_inputs
from aotpack.builder.capture.attention import to_rows
from aotpack.builder.capture.probing import agrees, attempt
from aotpack.builder.errors import UnsupportedModelError


@dataclass(frozen=True)
class Angles:
    """Stands in for both cos and sin. It is no tensor, so any other use of them fails loudly."""

    table: Tensor


def long_context_after(config: Any) -> int | None:
    """The length past which LongRoPE rotates a whole sequence by other frequencies."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("rope_type") != "longrope":
        return None
    return int(parameters["original_max_position_embeddings"])


def position_axes(model: Any, takes_images: bool) -> int:
    """LongRoPE's two sets of frequencies are two axes, of which a request uses one."""
    if takes_images and any(hasattr(module, "mrope_section") for module in model.modules()):
        return 3
    return 1 if long_context_after(model.config.get_text_config()) is None else 2


def recognize(module: nn.Module) -> Callable[..., tuple[Angles, Angles]] | None:
    """A substitute for the module's `forward`, if it is a rotary embedding."""
    rope_type = getattr(module, "rope_type", None)
    if rope_type is None or not list(module.buffers(recurse=False)):
        return None
    layer_types = sorted(rope_type) if isinstance(rope_type, dict) else [None]
    measured = {kind: _measure(module, kind) for kind in layer_types}
    by_axis = {kind: (x.flatten(0, 1), scale) for kind, (x, scale) in measured.items()}
    # Text has the same position on every axis, so one axis with all the frequencies serves it.
    for_text = {kind: (x.sum(dim=1), scale) for kind, (x, scale) in measured.items()}

    def forward(x: Any, position_ids: Any, layer_type: str | None = None) -> tuple[Angles, Angles]:
        step = step_inputs.current()
        # All at once: models ask in the order of a set, which differs from process to process.
        if module not in step.rotary_tables:
            is_text = hasattr(module, "mrope_section") and "image_rows" not in step.tensors
            settings = for_text if is_text else by_axis
            step.rotary_tables[module] = {
                kind: ops.rotary_table(step.tensors["positions"], *settings[kind])
                for kind in layer_types
            }
        angles = Angles(step.rotary_tables[module][layer_type])
        return angles, angles

    return forward


def _measure(module: nn.Module, layer_type: str | None) -> tuple[Tensor, float]:
    """The frequencies and scale with which `rotary_table` equals the module.

    The frequencies are [sets, axes, pairs]. Only LongRoPE has a second set.
    """
    prefix, arguments = (f"{layer_type}_", [layer_type]) if layer_type else ("", [])
    threshold = long_context_after(module.config)
    if layer_type and module.rope_type[layer_type] == "longrope":  # type: ignore[index]
        raise UnsupportedModelError(f"{type(module).__name__} uses LongRoPE for some layers only")
    axes = 3 if hasattr(module, "mrope_section") else 2 if module.rope_type == "axial" else 1
    rows = []
    for last in [3] if threshold is None else [min(3, threshold - 1), threshold]:
        copied = copy.deepcopy(module)  # a call can change its frequencies
        # A step along each axis alone shows which pairs follow it. The last row mixes them.
        positions = torch.cat([torch.eye(axes).long(), last + torch.arange(axes)[None]])
        position_ids = {1: positions.T, 2: positions, 3: positions.T[:, None]}[axes]
        cos, sin = (x.flatten(0, -2) for x in copied(torch.zeros(1), position_ids, *arguments))
        pairs, base = cos.shape[1] // 2, getattr(copied, f"{prefix}inv_freq").float()
        frequencies = base.repeat(-(-pairs // len(base)))[:pairs] * (sin[:axes, :pairs] != 0)
        scale = float(getattr(copied, f"{prefix}attention_scaling"))
        if not agrees((cos, sin), _cos_and_sin(ops.rotary_table(positions, frequencies, scale))):
            raise UnsupportedModelError(f"{type(module).__name__} lays out its angles in a new way")
        rows.append(frequencies)
    return torch.stack(rows), scale


def substitute_rotation(original: Callable[..., Any], heads_first: bool) -> Callable[..., Any]:
    """Heads come as [1, heads, tokens, head_dim], or else as [tokens, heads, head_dim]."""

    def apply(heads: Tensor, table: Tensor) -> Tensor:
        rows, head_dim = to_rows(heads) if heads_first else heads.flatten(1), heads.shape[-1]
        rotated: Tensor = ops.apply_rotary_emb(rows, table, head_dim).unflatten(1, (-1, head_dim))
        return rotated.transpose(0, 1)[None] if heads_first else rotated

    def rotate(q: Tensor, k: Tensor, cos: Any, sin: Any, *more: Any, **options: Any) -> Any:
        if not isinstance(cos, Angles) or not rotates_halves or more or options:
            raise UnsupportedModelError("its rotary embedding does not turn the halves of a head")
        return apply(q, cos.table), apply(k, cos.table)

    random = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, *((1, 2, 3, 8) if heads_first else (3, 2, 8)), generator=random)
    table = torch.randn(3, 8, generator=random)
    angles = _cos_and_sin(table[None] if heads_first else table)
    rotates_halves = agrees(
        attempt(lambda: original(q, k, *angles)), (apply(q, table), apply(k, table))
    )
    return rotate


def _cos_and_sin(table: Tensor) -> tuple[Tensor, ...]:
    """As transformers has them: once for each half of a head."""
    return tuple(torch.cat([half, half], dim=-1) for half in table.chunk(2, dim=-1))
