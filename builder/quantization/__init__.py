"""Weight formats, and how weights are rounded to them. See docs/quantization.md."""
