import json
import re
import shutil
import subprocess
import sys
import zipfile
from collections import Counter

import pytest
import torch
from transformers.models.gemma3 import modeling_gemma3

from aotpack.builder import BuildError, Progress, VerificationError, build
from aotpack.builder.capture.programs import capture_programs
from aotpack.builder.quantization.formats import encode
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.verify import loss, reference
from aotpack.builder.verify.again import verify_against
from aotpack.runtime import OptionError
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build.lowerings import LOWERINGS
from support.checkpoints import write_text_model


def test_the_same_inputs_give_the_same_bytes_in_another_process(checkpoint, package, tmp_path):
    program = "import sys; from aotpack.builder import build; print(build(sys.argv[1]))"
    command = [sys.executable, "-c", program, checkpoint("gemma3")]
    path = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.strip()
    assert path == "artifacts/gemma3-cpu.pkg"
    again, first = (Package.open(p).manifest for p in (tmp_path / path, package("gemma3", "int8")))
    assert again | {"verification": None} == first | {"verification": None}


def test_the_graph_does_not_depend_on_the_order_of_a_set(checkpoint, monkeypatch):
    def graph(reverse):
        def in_order(items):
            return sorted(set(items), reverse=reverse)

        monkeypatch.setattr(modeling_gemma3, "set", in_order, raising=False)
        return capture_programs(Checkpoint(checkpoint("gemma3")))["decoder"].to_json()

    assert graph(reverse=False) == graph(reverse=True)


def test_the_graph_has_merged_products_no_layout_ops_and_a_short_last_layer(package):
    nodes = Package.open(package("llama")).json("graphs/decoder.json")["nodes"]
    counts = Counter(node["op"] for node in nodes)
    assert (counts["linear"], counts["gated_activation"], counts["mul"]) == (2 * 4 + 1, 2, 0)
    assert [node["rows"] for node in nodes if node["op"] == "linear"][-5:] == ["tokens"] + [
        "outputs"
    ] * 4


@pytest.mark.parametrize(
    ("name", "weights", "op", "fault"),
    [
        ("mistral", "f32", "paged_attention", {"window": 22}),
        ("qwen3", "int8", "paged_attention", {"scale": 0.1}),
        ("qwen3_moe", "int8", "routed_experts", {"kind": "relu"}),
        ("qwen2_5_vl", "int8", "mm_encoder_attention", {"scale": 0.0}),
    ],
)
def test_a_wrong_lowering_fails_the_build_and_keeps_the_old_file(
    name, weights, op, fault, checkpoint, tmp_path, monkeypatch
):
    right = LOWERINGS[op]
    monkeypatch.setitem(LOWERINGS, op, lambda *args, **kwargs: right(*args, **kwargs | fault))
    (output := tmp_path / "out.pkg").write_bytes(b"old")
    with pytest.raises(VerificationError, match="verification failed"):
        build(checkpoint(name), weights=weights, output=output)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(output, b"old")]


def test_an_interrupted_build_leaves_nothing(checkpoint, tmp_path):
    class Interrupting(Progress):
        def advance(self, amount=1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(checkpoint("qwen3"), output=tmp_path / "out.pkg", progress=Interrupting())
    assert not list(tmp_path.iterdir())


def test_no_verify_is_recorded(checkpoint, tmp_path):
    path = build(checkpoint("qwen3"), output=tmp_path / "out.pkg", verify=False)
    record = Package.open(path).manifest["verification"]
    assert not record["verified"] and "kl_divergence" not in record
    assert {variant["status"] for variant in record["variants"]} == {"compiled only"}
    assert zipfile.ZipFile(path).namelist()[-1] == "manifest.json"


@pytest.mark.parametrize("name", ["gemma3", pytest.param("qwen3_vl_moe", marks=pytest.mark.slow)])
def test_a_layer_at_a_time_gives_the_same_verdict(name, checkpoint, package, tmp_path, monkeypatch):
    whole = Package.open(package(name, "int8")).manifest["verification"]
    monkeypatch.setattr(reference, "usable_memory", lambda: 0)
    monkeypatch.setattr(loss, "HIGH_KL_DIVERGENCE", 0)
    progress, warnings = Progress(), []
    progress.warn = warnings.append
    path = build(checkpoint(name), output=tmp_path / "out.pkg", progress=progress)
    layerwise = Package.open(path).manifest["verification"]
    assert "a layer at a time" in layerwise["reference"] != whole["reference"]
    assert layerwise["kl_divergence"] == pytest.approx(whole["kl_divergence"], rel=1e-2)
    assert "KL divergence" in warnings[0]


@pytest.mark.parametrize(
    ("weights", "record", "expected"),
    [
        ("int4", {"kl_divergence": 0.064}, "is 0.064 on text. For int4.*--weights int8"),
        ("int8", {"kl_divergence": 0.064}, "is 0.064 on text. This model.*16-bit"),
        ("int8", {"kl_divergence": 0.01, "image": {"kl_divergence": 0.2}}, "0.2 after an image"),
        ("int4", {"cosine": 0.948}, "cosine.*0.948. --weights int8"),
        ("int4", {"kl_divergence": 0.04, "image": {"kl_divergence": 0.04}}, "^$"),
    ],
    ids=str,
)
def test_a_high_loss_is_told_with_advice_for_its_format(weights, record, expected):
    progress, warnings = Progress(), []
    progress.warn = warnings.append
    loss.warn_of_loss(record, weights, progress)
    assert re.search(expected, "".join(warnings))


@pytest.mark.parametrize(("max_pixels", "count"), [(None, 1), (16777216, 0)])
def test_a_default_that_keeps_photos_whole_is_told_before_the_weights_are_fetched(
    max_pixels, count, checkpoint, tmp_path
):
    weights = shutil.ignore_patterns("*.safetensors*")
    folder = shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "model", ignore=weights)
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_pixels": 12845056}))
    progress, warnings = Progress(), []
    progress.warn = warnings.append
    with pytest.raises(BuildError, match=r"no weights: none of model\.safetensors"):
        build(folder, output=tmp_path / "out.pkg", max_pixels=max_pixels, progress=progress)
    assert sum("--max-pixels 1000000" in warning for warning in warnings) == count


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {}, "built from Qwen3ForCausalLM.*is LlamaForCausalLM"),
        ("qwen3", {"vocab_size": 300}, "different vocabularies"),
        ("qwen3", {"num_hidden_layers": 1}, "verification failed"),
    ],
)
def test_verifying_against_another_model_says_so(name, changes, message, tiny_package, tmp_path):
    folder = write_text_model(name, tmp_path / "model", **changes)
    with pytest.raises(VerificationError, match=message):
        verify_against(Package.open(tiny_package), str(folder), Progress())


def test_a_checkpoint_that_transformers_cannot_run_is_named(checkpoint):
    model = reference.load_reference(Checkpoint(checkpoint("llama")))
    with pytest.raises(VerificationError, match="transformers cannot run"):
        model.logits({"input_ids": torch.tensor([[10**6]])})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "npu"}, OptionError, "unknown target 'npu'; installed: cpu"),
        ({"weights": "int3"}, OptionError, "int3.*f32, bf16, int8"),
        ({"target_options": {"topology": "v5e"}}, OptionError, "--topology is not an option"),
        ({"max_pixels": 99}, OptionError, "--max-pixels"),
        ({"revision": "main"}, BuildError, "--revision"),
        ({"output": "."}, BuildError, "it is a folder"),
        ({"output": "absent/"}, BuildError, "it names a folder"),
    ],
)
def test_a_bad_option_is_named(options, error, message, checkpoint, tmp_path):
    with pytest.raises(error, match=message):
        build(checkpoint("qwen3"), **{"output": tmp_path / "out.pkg"} | options)


def test_int8_is_within_half_a_step_and_keeps_zeros():
    matrix = torch.randn(5, 150, generator=torch.Generator().manual_seed(0))
    matrix[1], matrix[2, :64] = 0, 1e4 * matrix[2, :64]
    encoded = encode(matrix, "int8")
    steps = encoded.scales.float().repeat_interleave(64, dim=1)[:, :150]
    assert ((encoded.decode() - matrix).abs() <= steps * 0.5001).all()
    assert encoded.values.abs().amax(dim=1).tolist() == pytest.approx(
        [127, 0, 127, 127, 127], abs=1
    )
