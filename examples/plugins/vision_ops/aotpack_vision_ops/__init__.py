"""Replaces three ops of the cpu target."""

from aotpack.runtime.targets import OpOverrides

OVERRIDES = OpOverrides(
    protocol=1, target="cpu", lowerings="aotpack_vision_ops.lowerings:LOWERINGS"
)
