"""What an xpu package holds, and how it loads."""

import zipfile
from collections import Counter

import numpy as np
import pytest

from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.conformance.recurrent_cases import RECURRENT_CASES
from aotpack.runtime import LLM
from aotpack.runtime.errors import OptionError, PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.targets.xpu.build import serialize
from aotpack.targets.xpu.run import executor, ir
from aotpack.targets.xpu.run.ir import ov


@pytest.fixture
def path(package):
    return package("qwen3", "int8", "xpu")


def kernels(package, program, **properties):
    """What OpenVINO's CPU device made of a program: the kind of each node, and the node."""
    core = ov.Core()
    compiled = core.compile_model(ir.read_model(core, package, program), "CPU", properties)
    nodes = compiled.get_runtime_model().get_ops()
    return [(node.rt_info["layerType"].astype(str), node) for node in nodes]


def test_openvino_fuses_every_norm_rotation_and_attention(path):
    counts = Counter(kind for kind, _ in kernels(Package.open(path), "decoder"))
    assert (counts["RMS"], counts["RoPE"], counts["PagedAttention"]) == (9, 4, 2)


@pytest.mark.parametrize(("weights", "stored"), [("f16", "f16"), ("int8", "i8")])
def test_weights_stay_compressed_in_the_kernels(weights, stored, package):
    nodes = kernels(Package.open(package("qwen3", weights, "xpu")), "decoder")
    products = [node for kind, node in nodes if kind == "FullyConnected"]
    assert [node.get_input_element_type(1).to_string() for node in products] == [stored] * 9


@pytest.mark.parametrize(("weights", "stored"), [("int8", "i8"), ("int4", "u4")])
def test_experts_stay_compressed_in_the_kernels(weights, stored, tmp_path):
    cases = CompiledCases(["experts"], tmp_path / "case.pkg", target="xpu", weights=weights)
    products = [node for kind, node in kernels(cases.package, "experts") if "Matmul" in kind]
    assert [node.get_input_element_type(1).to_string() for node in products] == [stored] * 4


def test_an_int4_embedding_stays_compressed_in_the_kernels(tmp_path):
    cases = CompiledCases(["lookups"], tmp_path / "case.pkg", target="xpu", weights="int4")
    gathers = [node for kind, node in kernels(cases.package, "lookups") if kind == "Gather"]
    assert "u4" in [node.get_input_element_type(0).to_string() for node in gathers]


def test_int4_and_int8_weights_stay_compressed_side_by_side(package):
    nodes = kernels(Package.open(package("qwen3", "int4", "xpu")), "decoder")
    products = [node for kind, node in nodes if kind == "FullyConnected"]
    assert {node.get_input_element_type(1).to_string() for node in products} == {"u4", "i8"}


@pytest.mark.parametrize("name", RECURRENT_CASES)
def test_a_device_that_narrows_its_arithmetic_narrows_the_states_too(name, tmp_path):
    """As a GPU does. Were a table converted on its way in, the op would write to the copy."""
    if "BF16" not in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        pytest.skip("this CPU has no narrow arithmetic")
    cases = CompiledCases([name], tmp_path / "case.pkg", target="xpu", weights="f16")
    nodes = kernels(cases.package, name, INFERENCE_PRECISION_HINT="bf16")
    tables = [node for _, node in nodes if node.get_friendly_name().startswith("state.")]
    assert [table.get_element_type() for table in tables] == [ov.Type.bf16] * 2
    for (reader,) in (table.output(0).get_target_inputs() for table in tables):
        assert reader.get_node().rt_info["layerType"].astype(str).startswith("Paged")


def test_angles_are_marked_to_stay_in_float32(path):
    package = Package.open(path)
    nodes = ir.read_model(ov.Core(), package, "decoder").get_ops()
    marked = [node for node in nodes if any("DisablePrecision" in key for key in node.rt_info)]
    kinds = {"Convert", "Constant", "Multiply", "ReduceSum", "Cos", "Sin"}
    assert {node.get_type_name() for node in marked} == kinds


def test_the_members_are_plain_ir_with_a_tied_weight_stored_once(path, tmp_path):
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path)
    core = ov.Core()
    core.get_versions("CPU")
    constants = {
        n.get_friendly_name(): n for n in core.read_model(tmp_path / "xpu/decoder.xml").get_ops()
    }
    package = Package.open(path)
    index = package.json("xpu/decoder.weights.json")
    (name,) = (n for n, entry in index.items() if entry["shape"] == [475, 2, 64])
    stored = np.frombuffer(
        package.view("xpu/decoder.bin"), np.int8, 475 * 128, index[name]["offset"]
    )
    assert np.array_equal(constants[name].data.ravel(), stored)


@pytest.mark.parametrize("inputs", [ir.USED_INPUTS, 21, 30])
def test_ir_loads_where_attention_had_another_number_of_inputs(inputs, tmp_path, monkeypatch):
    """As when an OpenVINO of another release wrote the package."""

    def of_another_release(emitter):
        xml, constants = serialize.serialize(emitter)
        root = ir.ElementTree.fromstring(xml)
        with monkeypatch.context() as patch:
            patch.setattr(ir, "UNUSED_INPUTS", [("i32", (0,))] * (inputs - ir.USED_INPUTS))
            ir._fit_attention(root)
        assert len(root.find(f".//layer[@type='{ir.ATTENTION}']/input")) == inputs
        return ir.ElementTree.tostring(root), constants

    monkeypatch.setattr("aotpack.targets.xpu.build.compiler.serialize", of_another_release)
    cases = CompiledCases(["wide_attention"], tmp_path / "old.pkg", target="xpu", weights="f32")
    cases.check("wide_attention", *cases.variants)


@pytest.mark.parametrize(("name", "layout"), [("wide_attention", 1), ("sinks", 2)])
def test_the_layout_rises_only_where_an_earlier_runtime_would_drop_sinks(name, layout, tmp_path):
    cases = CompiledCases([name], tmp_path / "case.pkg", target="xpu", weights="f16")
    assert cases.package.manifest["target_settings"]["layout_version"] == layout


def test_a_missing_device_is_named_and_nothing_falls_back(path, monkeypatch):
    monkeypatch.setattr(executor, "_gpus", lambda _: [])
    with pytest.raises(PackageError, match=r"intel-opencl-icd.*--device cpu"):
        LLM(path)
    with pytest.raises(OptionError, match=r"--device gpu\.3"):
        LLM(path, device="gpu.3")


@pytest.mark.parametrize(
    ("name", "weights", "capability", "reason"),
    [
        ("experts", "f32", "GPU_HW_MATMUL", "no float32 experts"),
        ("ungated_experts", "int8", "FP16", "only on a GPU with XMX"),
    ],
)
def test_a_gpu_that_has_no_kernel_for_experts_says_so_and_a_build_goes_by_proxy(
    name, weights, capability, reason, tmp_path, monkeypatch
):
    monkeypatch.setattr(executor, "_gpus", lambda _: ["gpu"])
    monkeypatch.setattr(ov.Core, "get_property", lambda *_: [capability])
    cases = CompiledCases([name], tmp_path / "case.pkg", target="xpu", weights=weights)
    assert [(variant.device, variant.by_proxy) for variant in cases.variants] == [("cpu", True)]
    with pytest.raises(PackageError, match=f"cannot run on gpu: .*{reason}"):
        executor.XpuExecutor(cases.package, EngineOptions().for_executor())
