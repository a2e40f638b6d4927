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
from aotpack.builder.errors import UnsupportedModelError


@dataclass(frozen=True)
class Angles:
    """Stands in for both cos and sin. It is no tensor, so any other use of them fails loudly."""

    table: Tensor


def long_context_after(config: Any) -> int | None:
    """The length past which LongRoPE turns a whole sequence by other frequencies."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("rope_type") != "longrope":
        return None
    return int(parameters["original_max_position_embeddings"])


def position_axes(config: Any) -> int:
    """LongRoPE's two sets of frequencies are two axes, of which a request uses one."""
    return 1 if long_context_after(config) is None else 2


def recognize(module: nn.Module) -> Callable[..., tuple[Angles, Angles]] | None:
    """A substitute for the module's `forward`, if it is a rotary embedding."""
    rope_type = getattr(module, "rope_type", None)
    if rope_type is None or not list(module.buffers(recurse=False)):
        return None
    layer_types = list(rope_type) if isinstance(rope_type, dict) else [None]
    settings = {kind: _measure(module, kind) for kind in layer_types}

    def forward(x: Any, position_ids: Any, layer_type: str | None = None) -> tuple[Angles, Angles]:
        positions = step_inputs.current().tensors["positions"]
        angles = Angles(ops.rotary_table(positions, *settings[layer_type]))
        return angles, angles

    return forward


def _measure(module: nn.Module, layer_type: str | None) -> tuple[Tensor, float]:
    """The frequencies and scale with which `rotary_table` equals the module."""
    prefix, arguments = (f"{layer_type}_", [layer_type]) if layer_type else ("", [])
    threshold = long_context_after(module.config)
    if layer_type and module.rope_type[layer_type] == "longrope":  # type: ignore[index]
        raise UnsupportedModelError(f"{type(module).__name__} uses LongRoPE for some layers only")
    rows = []
    for last in [3] if threshold is None else [min(3, threshold - 1), threshold]:
        trial = copy.deepcopy(module)  # a call can change its frequencies
        positions = torch.tensor([[0, 1, last]])
        result = trial(torch.zeros(1), positions, *arguments)
        frequencies = getattr(trial, f"{prefix}inv_freq").float().clone()
        scale = float(getattr(trial, f"{prefix}attention_scaling"))
        cos, sin = ops.rotary_table(positions.T, frequencies[None], scale).chunk(2, dim=-1)
        if not _equal(result, (cos.repeat(1, 2)[None], sin.repeat(1, 2)[None])):
            raise UnsupportedModelError(f"{type(module).__name__} lays out its angles in a new way")
        rows.append(frequencies)
    return torch.stack(rows), scale


def substitute_rotation(original: Callable[..., Any]) -> Callable[..., Any]:
    def rotate(q: Tensor, k: Tensor, cos: Any, sin: Any, *more: Any, **options: Any) -> Any:
        if not isinstance(cos, Angles) or not is_plain or more or options:
            raise UnsupportedModelError("its rotary embedding does not turn the halves of a head")
        return _rotate(q, cos.table), _rotate(k, cos.table)

    is_plain = _turns_halves(original)
    return rotate


def _rotate(heads: Tensor, table: Tensor) -> Tensor:
    head_dim = heads.shape[-1]
    rotated: Tensor = ops.apply_rotary_emb(to_rows(heads), table, head_dim)
    return rotated.unflatten(1, (-1, head_dim)).transpose(0, 1)[None]


def _turns_halves(original: Callable[..., Any]) -> bool:
    random = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 1, 2, 3, 8, generator=random)
    table = torch.randn(3, 8, generator=random)
    cos, sin = (half.repeat(1, 2)[None] for half in table.chunk(2, dim=-1))
    try:
        return _equal(original(q, k, cos, sin), (_rotate(q, table), _rotate(k, table)))
    except Exception:  # it takes other arguments or shapes
        return False


def _equal(results: Any, expected: tuple[Tensor, Tensor]) -> bool:
    return isinstance(results, tuple) and all(
        result.shape == wanted.shape and torch.allclose(result, wanted, atol=1e-5)
        for result, wanted in zip(results, expected, strict=True)
    )
