"""Quantized checkpoints. Each writer returns the model that holds their weights, dequantized.

compressed-tensors and bitsandbytes write their own. The others follow their published layouts.
"""

import json
import shutil

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.adapters import load_base

# Whole groups of 128, as these methods need.
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}


def _rewrite(source, folder, settings, encode):
    """`encode(key, tensor)` gives the tensors to store and the dequantized one, or else None."""
    stored, dequantized = {}, {}
    for shard in source.glob("*.safetensors"):
        for key, tensor in load_file(shard).items():
            parts, dequantized[key] = encode(key, tensor.float()) or ({key: tensor}, tensor.float())
            stored |= parts
    plain = folder.with_name(f"{folder.name}-dequantized")
    for destination, tensors in ((folder, stored), (plain, dequantized)):
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns("model*"))
        tensors = {key: x.contiguous().clone() for key, x in tensors.items()}
        save_file(tensors, destination / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return load_base(plain)


def _is_linear(key):
    return key.endswith("_proj.weight") and "visual" not in key


def _round(weight, groups, bits, symmetric=False):
    """Levels of [inputs, outputs], zero points and scales of [groups, outputs], and the result."""
    top = 2**bits - 1
    by_group = torch.stack([weight.T[groups == group] for group in groups.unique()])
    if symmetric:  # as AutoRound does it: the largest weight gets level 0, whatever its sign
        largest = by_group.gather(1, by_group.abs().argmax(dim=1, keepdim=True))[:, 0]
        scales = (largest / -(2 ** (bits - 1))).half()
        zeros = torch.full(scales.shape, 2 ** (bits - 1))
    else:
        scales = ((by_group.amax(dim=1) - by_group.amin(dim=1)) / top).half()
        zeros = (-by_group.amin(dim=1) / scales).round().clamp(0, top).long()
        zeros[0, 1] = 0  # which GPTQ's first form cannot store without borrowing
    levels = ((weight.T / scales[groups]).round() + zeros[groups]).clamp(0, top).long()
    return levels, zeros, scales, ((levels - zeros[groups]) * scales[groups].float()).T


def _words(numbers, bits, order=None, less=0):
    """Packs each row into int32, lowest bits first."""
    fields = numbers.numpy().reshape(len(numbers), -1, 32 // bits)[..., order or slice(None)]
    words = ((fields - less) << np.arange(0, 32, bits)).sum(axis=-1)
    return torch.from_numpy(words.astype(np.int32))


def write_awq(source, folder, group=128):
    def encode(key, weight):
        if not _is_linear(key):
            return None
        levels, zeros, scales, values = _round(weight, torch.arange(weight.shape[1]) // group, 4)
        order, stem = [0, 2, 4, 6, 1, 3, 5, 7], key.removesuffix("weight")
        parts = {"qweight": _words(levels, 4, order), "qzeros": _words(zeros, 4, order)}
        return {stem + name: x for name, x in (parts | {"scales": scales}).items()}, values

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    return _rewrite(source, folder, settings | {"zero_point": True}, encode)


def write_gptq(source, folder, form="gptq", bits=4, group=128, desc_act=False, sym=False):
    def encode(key, weight):
        if not _is_linear(key):
            return None
        groups = torch.arange(weight.shape[1]) // (group if group > 0 else weight.shape[1])
        if desc_act:
            groups = groups[torch.randperm(len(groups), generator=torch.manual_seed(0))]
        levels, zeros, scales, values = _round(weight, groups, bits, sym)
        parts = {
            "qweight": _words(levels.T, bits).T,
            "qzeros": _words(zeros, bits, less=int(form == "gptq")),
            "scales": scales,
            "g_idx": groups.int(),
            **({"bias": torch.zeros(len(weight)).half()} if "mlp" in key else {}),
        }
        return {key.removesuffix("weight") + name: x for name, x in parts.items()}, values

    settings = {"bits": bits, "group_size": group, "desc_act": desc_act, "sym": sym}
    settings |= {"quant_method": "gptq", "checkpoint_format": form}
    return _rewrite(source, folder, settings, encode)


def write_fp8(source, folder, block=128):
    def encode(key, weight):
        if not _is_linear(key):
            return None
        stored, values = torch.empty_like(weight, dtype=torch.float8_e4m3fn), weight.clone()
        scales = torch.empty([-(-size // block) for size in weight.shape])
        for row, column in np.ndindex(scales.shape):
            tile = np.s_[row * block : (row + 1) * block, column * block : (column + 1) * block]
            scales[row, column] = weight[tile].abs().max() / 448
            stored[tile] = (weight[tile] / scales[row, column]).to(stored.dtype)
            values[tile] = stored[tile].float() * scales[row, column]
        return {key: stored, f"{key}_scale_inv": scales}, values

    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return _rewrite(source, folder, settings | {"weight_block_size": [block, block]}, encode)


def write_mxfp4(source, folder):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    numbers = torch.cat([magnitudes, -magnitudes])

    def encode(key, weight):
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        blocks = weight.mT.unflatten(-1, (-1, 32))
        exponents = (blocks.abs().amax(dim=-1, keepdim=True) / 6).log2().ceil()
        codes = ((blocks / 2**exponents)[..., None] - numbers).abs().argmin(dim=-1)
        parts = {
            f"{key}_blocks": (codes[..., ::2] | codes[..., 1::2] << 4).byte(),
            f"{key}_scales": (exponents[..., 0] + 127).byte(),
        }
        return parts, (numbers[codes] * 2**exponents).flatten(-2).mT

    return _rewrite(source, folder, {"quant_method": "mxfp4"}, encode)


def write_bitsandbytes(source, folder, kind="nf4", nested=True):
    from bitsandbytes import functional

    def encode(key, weight):
        if not _is_linear(key):
            return None
        packed, state = functional.quantize_4bit(
            weight.bfloat16(), quant_type=kind, compress_statistics=nested
        )
        parts = {f"{key}.{name}": x for name, x in state.as_dict(packed=True).items()}
        return parts | {key: packed}, functional.dequantize_4bit(packed, state).float()

    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
    )
    return _rewrite(source, folder, settings.to_dict(), encode)


def write_compressed(source, folder, scheme, **weights):
    """`scheme` is one of the library's presets, and `weights` changes it."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization.utils import calculate_qparams

    chosen = quantization.preset_name_to_scheme(scheme, ["Linear"])
    how = chosen.weights = chosen.weights.model_copy(update=weights)
    form = infer_module_format(torch.nn.Linear, chosen).value

    def encode(key, weight):
        if not _is_linear(key):
            return None
        shape = {
            "tensor": weight.shape,
            "channel": (1, weight.shape[1]),
            "group": (1, how.group_size),
            "block": how.block_structure,
        }[how.strategy]
        low, high = (
            sign * torch.max_pool2d(sign * weight[None], shape, ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        scale, zero = calculate_qparams(low, high, how)
        if how.strategy == "tensor":
            scale, zero = scale[0], zero[0]
        scale = scale.bfloat16().float()
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        parts = BaseCompressor.get_value_from_registry(form).compress(state, chosen)
        parts["weight_scale"] = scale.bfloat16()
        if chosen.input_activations and not chosen.input_activations.dynamic:
            parts["input_scale"] = torch.ones(1)
        values = quantization.fake_quantize(weight, scale, zero, how).bfloat16().float()
        return {key.removesuffix("weight") + name: x for name, x in parts.items()}, values

    config = quantization.QuantizationConfig(
        config_groups={"group_0": chosen},
        format=form,
        quantization_status="compressed",
        ignore=["lm_head", "re:.*visual.*"],
    )
    return _rewrite(source, folder, config.model_dump(mode="json"), encode)
