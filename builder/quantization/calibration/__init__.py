"""Rounds a decoder to int4 with the least harm to its answers. See docs/quantization.md."""
