"""Checkpoints that come quantized. Each method gives back a layer's weight as floats."""

from transformers import PreTrainedConfig

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.source.quantized.compressed import CompressedTensors
from aotpack.builder.source.quantized.floats import Bitsandbytes, Fp8, Mxfp4
from aotpack.builder.source.quantized.integers import Awq, Gptq
from aotpack.builder.source.quantized.method import Method

__all__ = ["Method", "take_method"]

METHODS = {cls.name: cls for cls in (Awq, Bitsandbytes, CompressedTensors, Fp8, Gptq, Mxfp4)}


def take_method(config: PreTrainedConfig) -> Method | None:
    """Also removes it from the config, which then describes the dequantized model."""
    found = [vars(x).pop("quantization_config", None) for x in (config, config.get_text_config())]
    if not (settings := found[0] or found[1]):
        return None
    if not isinstance(settings, dict):
        raise BuildError("quantization_config in config.json must be an object")
    # bitsandbytes came first, and its early checkpoints name no method.
    implied = Bitsandbytes.name if "load_in_8bit" in settings else None
    if (name := str(settings.get("quant_method", implied)).lower()) not in METHODS:
        raise UnsupportedModelError(
            f"unknown quant_method {settings.get('quant_method')!r} in quantization_config. Build "
            f"from the original model, or from one of these forms: {', '.join(METHODS)}."
        )
    return METHODS[name](settings)
