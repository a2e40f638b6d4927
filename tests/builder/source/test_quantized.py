"""Checkpoints that come quantized, against their dequantized models."""

import json
import shutil
from functools import partial

import pytest
import torch
from click.testing import CliRunner

from aotpack.builder import BuildError, Progress, build
from aotpack.builder.capture.programs import capture_programs
from aotpack.builder.graph import weight_of
from aotpack.builder.quantization import quantize
from aotpack.builder.quantization.forms import Forms
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.quantized import METHODS
from aotpack.builder.weights import Matrix
from aotpack.cli.main import main
from aotpack.runtime.package import Package
from support import quantized_checkpoints as forms
from support import reference
from support.adapters import write_adapter
from support.checkpoints import edit_tensors, write_text_model

slow = pytest.mark.slow
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9}
# The model type, and what it sets beside the sizes.
MODELS = {
    "dense": ("qwen2", {"tie_word_embeddings": False}),
    "experts": ("qwen3_moe", {"moe_intermediate_size": 128}),
    "gpt_oss": ("gpt_oss", _EXPERTS | {"max_position_embeddings": 131072}),
}
compressed = forms.write_compressed
FORMS = {
    "awq": ("dense", forms.write_awq),
    "awq, experts": ("experts", forms.write_awq),
    "awq, groups of 32": ("dense", partial(forms.write_awq, group=32)),
    "gptq": ("dense", forms.write_gptq),
    "gptq_v2": ("dense", partial(forms.write_gptq, form="gptq_v2", group=64)),
    "gptq, act order": ("dense", partial(forms.write_gptq, desc_act=True)),
    "gptq, symmetric": ("dense", partial(forms.write_gptq, sym=True, group=-1)),
    "gptq, 8 bits": ("dense", partial(forms.write_gptq, bits=8)),
    "gptq, 2 bits": ("dense", partial(forms.write_gptq, bits=2)),
    "W4A16": ("dense", partial(compressed, scheme="W4A16")),
    "W4A16_ASYM": ("experts", partial(compressed, scheme="W4A16_ASYM")),
    "W8A16": ("dense", partial(compressed, scheme="W8A16")),
    "W8A8": ("dense", partial(compressed, scheme="W8A8")),
    "FP8": ("dense", partial(compressed, scheme="FP8")),
    "FP8_DYNAMIC": ("qwen2_5_vl", partial(compressed, scheme="FP8_DYNAMIC")),
    "FP8_BLOCK": ("dense", partial(compressed, scheme="FP8_BLOCK")),
    "fp8": ("experts", forms.write_fp8),
    "fp8, short blocks": ("qwen3_vl", partial(forms.write_fp8, block=64)),
    "mxfp4": ("gpt_oss", forms.write_mxfp4),
    "nf4": ("dense", forms.write_bitsandbytes),
    "fp4": ("qwen3_vl", partial(forms.write_bitsandbytes, kind="fp4", nested=False)),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory, checkpoint):
    """written(form) gives its folder and its dequantized model."""
    root, made = tmp_path_factory.mktemp("quantized"), {}

    def get(form):
        name, write = FORMS[form]
        if name in MODELS and not (root / name).exists():
            write_text_model(MODELS[name][0], root / name, **forms.SIZES | MODELS[name][1])
        if form not in made:
            made[form] = write(root / name if name in MODELS else checkpoint(name), root / form)
        return root / form, made[form]

    return get


class Warnings(Progress, list):
    warn = list.append


def int4_matrices(source, monkeypatch, centered=False):
    """With the warnings, or "calibrated" for each call of that."""
    graphs, events = capture_programs(source), Warnings()
    monkeypatch.setattr(quantize, "calibrate", lambda *_: events.append("calibrated"))
    quantize.quantize_graphs(graphs, source, "int4", events, Forms(centered_int4=centered))
    weights = map(weight_of, graphs["decoder"].weights())
    return [x for x in weights if isinstance(x, Matrix) and x.format == "int4"], events


@pytest.mark.parametrize("form", FORMS)
def test_each_tensor_is_that_of_the_dequantized_model(form, written):
    folder, model = written(form)
    tensors = Checkpoint(folder).tensors
    for name, expected in model.named_parameters():
        assert tensors.read(name).float().equal(expected), name
    assert not tensors.unused


@pytest.mark.parametrize("form", [x if x == "gptq" else pytest.param(x, marks=slow) for x in FORMS])
def test_each_form_builds_to_the_logits_of_its_dequantized_model(form, written, tmp_path):
    folder, model = written(form)
    reference.assert_package_equals(
        build(folder, weights="f32", output=tmp_path / "out.pkg"), model
    )


@pytest.mark.parametrize("form", ["fp8", "mxfp4", "W4A16", "W8A8", "FP8_BLOCK"])
def test_transformers_reads_these_forms_alike(form, written):
    folder, model = written(form)
    theirs = type(model).from_pretrained(folder, dtype=torch.float32, **_dequantizing(folder))
    for name, expected in model.named_parameters():
        assert theirs.get_parameter(name).float().equal(expected), name


def _dequantizing(folder):
    from transformers.quantizers import AutoQuantizationConfig

    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    return {
        "quantization_config": AutoQuantizationConfig.from_dict(settings | {"dequantize": True})
    }


@pytest.mark.parametrize(
    ("method", "words", "zeros"),
    [
        (
            "awq",
            "75316420 a8649753 db97ca86 0ecafdb9 31fd20ec 6420531f 97538642 ca86b975",
            "b975a864",
        ),
        (
            "gptq",
            "52fc9630 630da741 741eb852 852fc963 9630da74 a741eb85 b852fc96 c9630da7",
            "a9876543",
        ),
    ],
)
def test_words_that_autoawq_and_autogptq_packed(method, words, zeros):
    """From the packers of AutoAWQ 0.2.9 and AutoGPTQ 0.7.1, given the levels below."""
    words, zeros = (
        torch.tensor([[int(word, 16) for word in text.split()]]).int() for text in (words, zeros)
    )
    words = words.T if method == "awq" else words
    parts = {"qweight": words, "qzeros": zeros, "scales": torch.ones(1, 8)}
    outputs, inputs = torch.arange(8)[:, None], torch.arange(8)
    expected = (outputs + 3 * inputs) % 16 - (outputs + 4)
    assert METHODS[method]({"bits": 4}).values(None, parts).equal(expected.float())


def test_compressed_tensors_with_activation_order(written, tmp_path):
    """The library no longer writes it, so a checkpoint's columns are shuffled here."""
    from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

    source = written("W4A16")[0].parent / "dense"
    model = forms.write_compressed(source, folder := tmp_path / "model", "W4A16")
    layer, order = "model.layers.1.mlp.down_proj", torch.randperm(256)

    def shuffle(tensors):
        levels = unpack_from_int32(tensors[f"{layer}.weight_packed"], 4, torch.Size((128, 256)))
        tensors[f"{layer}.weight_packed"] = pack_to_int32(levels[:, order], 4)
        tensors[f"{layer}.weight_g_idx"] = (order // 128).int()

    file = edit_tensors(folder, shuffle) / "config.json"
    config = json.loads(file.read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    file.write_text(json.dumps(config))
    weight = Checkpoint(folder).tensors.read(f"{layer}.weight")
    assert weight.float().equal(model.get_parameter(f"{layer}.weight")[:, order])


@pytest.mark.parametrize(
    ("form", "centered"),
    [
        ("awq, experts", False),
        ("gptq, symmetric", True),
        *(pytest.param(x, False, marks=slow) for x in ("gptq", "gptq, 2 bits", "W4A16_ASYM")),
    ],
)
def test_int4_keeps_levels_that_fit_and_skips_calibration(form, centered, written, monkeypatch):
    folder, model = written(form)
    matrices, events = int4_matrices(Checkpoint(folder), monkeypatch, centered)
    assert not events and len(matrices) == 8 and all(x.centered == centered for x in matrices)
    for matrix in matrices:
        parts = [model.get_parameter(part.parameter).flatten(0, -2) for part in matrix.parts]
        # Only one rounding to bfloat16 is lost. Another level would be 1/15 away, or more.
        torch.testing.assert_close(matrix.values(), torch.cat(parts), rtol=2**-8, atol=0)


@pytest.mark.parametrize(
    ("form", "centered"),
    [
        ("gptq, act order", False),
        *(pytest.param(x, False, marks=slow) for x in ("awq, groups of 32", "W8A16", "nf4")),
        pytest.param("awq", True, marks=slow),
    ],
)
def test_int4_says_when_it_rounds_a_second_time(form, centered, written, monkeypatch):
    matrices, events = int4_matrices(Checkpoint(written(form)[0]), monkeypatch, centered)
    assert "rounded a second time" in events[0] and events[1:] == ["calibrated"]
    assert not any(matrix.kept for matrix in matrices)


@pytest.mark.parametrize("target", ["cpu", *(pytest.param(x, marks=slow) for x in ("xpu", "cuda"))])
def test_kept_levels_lose_next_to_nothing_and_verify_again(target, written, tmp_path):
    folder, _ = written("gptq, symmetric")
    path = build(folder, weights="int4", target=target, output=tmp_path / "out.pkg")
    manifest = Package.open(path).manifest
    assert manifest["source"]["quantization"] == "gptq"
    assert "as aotpack dequantized them" in manifest["verification"]["reference"]
    assert manifest["verification"]["kl_divergence"] < 0.003
    result = CliRunner().invoke(main, ["verify", str(path), "--model", str(folder)])
    assert result.exit_code == 0, result.output


@slow
def test_an_adapter_on_a_base_of_bitsandbytes(written, tmp_path):
    folder, model = written("nf4")
    model = write_adapter(model.name_or_path, tmp_path / "tuned")
    path = build(folder, lora=tmp_path / "tuned", weights="f32", output=tmp_path / "out.pkg")
    reference.assert_package_equals(path, model)


def test_an_adapter_moves_a_base_off_its_levels(written, tmp_path):
    folder, model = written("awq")
    write_adapter(model.name_or_path, tmp_path)
    for lora in (None, tmp_path):
        source = Checkpoint(folder, lora=lora)
        weight = source.original(source.weight("model.layers.0.self_attn.q_proj.weight"))
        assert (weight.grid() is None) == bool(lora)


_LAYER = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("awq", {"quant_method": "AWQ", "format": None}),
        ("nf4", {"load_in_4bit": True, "load_in_8bit": False}),
        (
            "W8A8",
            {"quant_method": "compressed-tensors", "format": "int-quantized"}
            | {"config_groups": {"W8A8": ["Linear"]}},
        ),
    ],
)
def test_other_ways_to_write_the_settings(form, settings, written, tmp_path):
    folder, model = written(form)
    file = shutil.copytree(folder, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))
    weight = Checkpoint(file.parent).tensors.read(f"{_LAYER}.weight")
    assert weight.float().equal(model.get_parameter(f"{_LAYER}.weight"))


@pytest.mark.parametrize(
    ("write", "settings", "change", "message"),
    [
        (forms.write_gptq, {"checkpoint_format": "marlin"}, {}, "checkpoint_format 'marlin'"),
        (forms.write_gptq, {"bits": 3}, {}, "bits 3"),
        (FORMS["gptq, symmetric"][1], {"checkpoint_format": "gptq_v2"}, {}, "are one off"),
        (forms.write_awq, {"checkpoint_format": "gemv"}, {}, "checkpoint_format 'gemv'"),
        (FORMS["W4A16"][1], {"config_groups": {"a": {"weights": 4}}}, {}, "a in quant.* not valid"),
        (forms.write_gptq, {}, {"qzeros": None}, rf"lacks the tensor {_LAYER}\.qzeros"),
        (forms.write_awq, {}, {"scales": torch.ones(1, 24)}, rf"{_LAYER}\.weight has shape"),
        (forms.write_awq, {}, {"qzeros": torch.ones(1, 32)}, "do not fit together as awq's do"),
        (forms.write_awq, {}, {"act.scales": torch.ones(9)}, "scales its activations"),
        (forms.write_fp8, {"weight_block_size": [64, 64]}, {}, "not those of blocks of"),
        (forms.write_fp8, {}, {"weight_scale_inv": None}, "is quantized, to torch.float8"),
        (forms.write_fp8, {"quant_method": "bitsandbytes", "load_in_8bit": 1}, {}, "load_in_8bit"),
        (FORMS["W4A16"][1], {"transform_config": {"a": 1}}, {}, "transform_config"),
        (FORMS["W4A16"][1], {"format": "marlin-24"}, {}, "format 'marlin-24'"),
    ],
)
def test_a_fault_is_named(write, settings, change, message, written, tmp_path):
    write(written("awq")[0].parent / "dense", folder := tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))

    def edit(tensors):
        for name, tensor in change.items():
            tensors[f"{_LAYER}.{name}"] = tensor
            if tensor is None:
                del tensors[f"{_LAYER}.{name}"]

    with pytest.raises(BuildError, match=message):
        Checkpoint(edit_tensors(folder, edit)).tensors.read(f"{_LAYER}.weight")
