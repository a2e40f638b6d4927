"""The substitute for the module that makes rotary angles. passes/rotations.py finds their use."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aotpack.builder import ops
from aotpack.builder.capture import step_inputs
from aotpack.builder.capture.probing import agrees, attempt
from aotpack.builder.errors import UnsupportedModelError

# The ways in which a module lays out a table of cosines and then sines, as what it returns.
_FORMS: tuple[Callable[[Tensor, Tensor], Any], ...] = (
    lambda *both: tuple(torch.cat([x, x], dim=-1) for x in both),
    lambda *both: tuple(x.repeat_interleave(2, dim=-1) for x in both),
    lambda *both: both,
    torch.complex,
    lambda *both: tuple(_each_half_twice(x) for x in both),
)


class _Measured(NamedTuple):
    frequencies: Tensor  # [sets, axes, pairs]. Only LongRoPE has a second set.
    scale: float
    form: Callable[[Tensor, Tensor], Any]
    is_batched: bool  # some towers' tables have no batch axis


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


def recognize(module: nn.Module) -> Callable[..., Any] | None:
    """A substitute for the module's `forward`, if it is a rotary embedding."""
    rope_type = getattr(module, "rope_type", None)
    if rope_type is None or not list(module.buffers(recurse=False)):
        return None
    layer_types = sorted(rope_type) if isinstance(rope_type, dict) else [None]
    measured = {kind: found for kind in layer_types if (found := _measure(module, kind))}
    if len(measured) < len(layer_types):
        return None
    by_axis = {kind: x.frequencies.flatten(0, 1) for kind, x in measured.items()}
    # Text has the same position on every axis, so one axis with all the frequencies serves it.
    for_text = {kind: x.frequencies.sum(dim=1) for kind, x in measured.items()}

    def forward(x: Any, position_ids: Any, layer_type: str | None = None) -> Any:
        step = step_inputs.current()
        # All at once: models ask in the order of a set, which differs from process to process.
        if module not in step.rotary_tables:
            is_text = hasattr(module, "mrope_section") and "image_rows" not in step.tensors
            frequencies = for_text if is_text else by_axis
            step.rotary_tables[module] = {
                kind: ops.rotary_table(step.tensors["positions"], frequencies[kind], each.scale)
                for kind, each in measured.items()
            }
        table = step.rotary_tables[module][layer_type]
        batched = table[None] if measured[layer_type].is_batched else table
        return measured[layer_type].form(*batched.chunk(2, dim=-1))

    return forward


def _measure(module: nn.Module, layer_type: str | None) -> _Measured | None:
    """How `rotary_table` equals the module, if it does."""
    threshold = long_context_after(module.config)
    if layer_type and module.rope_type[layer_type] == "longrope":  # type: ignore[index]
        raise UnsupportedModelError(f"{type(module).__name__} uses LongRoPE for some layers only")
    lasts = [3] if threshold is None else [min(3, threshold - 1), threshold]
    sets = [attempt(partial(_measure_up_to, module, layer_type, last)) for last in lasts]
    if not all(sets) or len({each[1:] for each in sets}) > 1:
        return None
    return _Measured(torch.stack([each.frequencies for each in sets]), *sets[0][1:])


def _measure_up_to(module: Any, layer_type: str | None, last: int) -> _Measured | None:
    prefix, arguments = (f"{layer_type}_", [layer_type]) if layer_type else ("", [])
    axes = 3 if hasattr(module, "mrope_section") else 2 if module.rope_type == "axial" else 1
    module = copy.deepcopy(module)  # a call can change its frequencies
    # A step along each axis alone shows which pairs follow it. The last row mixes them.
    positions = torch.cat([torch.eye(axes).long(), last + torch.arange(axes)[None]])
    base = getattr(module, f"{prefix}inv_freq").float()
    scale = float(getattr(module, f"{prefix}attention_scaling"))
    if axes == 2:
        return _measure_axial(module, positions, base, scale)
    result = module(torch.zeros(1), positions.T if axes == 1 else positions.T[:, None], *arguments)
    frequencies = base[None]
    if axes > 1:
        frequencies = frequencies * (result[1].flatten(0, -2)[:axes, : len(base)] != 0)
    return _fitted(result, positions, frequencies, scale, is_batched=True)


def _measure_axial(module: Any, positions: Tensor, base: Tensor, scale: float) -> _Measured | None:
    """Half of the pairs follow each axis. Both have all of the frequencies, or each has half."""
    for is_batched, halves in product((False, True), ((base, base), base.chunk(2))):
        call = partial(module, torch.zeros(1), positions[None] if is_batched else positions)
        if found := _fitted(attempt(call), positions, torch.block_diag(*halves), scale, is_batched):
            return found
    return None


def _fitted(
    result: Any, positions: Tensor, frequencies: Tensor, scale: float, is_batched: bool
) -> _Measured | None:
    table = ops.rotary_table(positions, frequencies, scale)
    parts = (table[None] if is_batched else table).chunk(2, dim=-1)
    form = next((form for form in _FORMS if agrees(result, form(*parts))), None)
    return _Measured(frequencies, scale, form, is_batched) if form else None


def _each_half_twice(x: Tensor) -> Tensor:
    return torch.cat([half for half in x.chunk(2, dim=-1) for _ in range(2)], dim=-1)
