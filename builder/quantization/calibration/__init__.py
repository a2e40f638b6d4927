"""Rounds a decoder to int4 with the least loss to its answers. See docs/quantization.md."""
