"""The path under which plugins import the ops of recurrent layers."""

from aotpack.builder.ops import causal_conv1d, gated_delta, softplus, ssd_scan

__all__ = ["causal_conv1d", "gated_delta", "softplus", "ssd_scan"]
