"""The GPU path, with ONNX Runtime's WebGPU provider in the place of its CUDA one.

This holds our reading of PagedAttention to a kernel that we did not write, and runs the code that
binds buffers and keeps the cache on a device. `make test-webgpu` brings a software Vulkan driver.
"""

from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnxruntime_ep_webgpu as plugin
import pytest
from onnx import parser

from aotpack.builder import build
from aotpack.builder.conformance.op_cases import CASES
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.conformance.recurrent_cases import RECURRENT_CASES
from aotpack.builder.graph import PAGING
from aotpack.builder.verify.tolerance import ERROR_LIMITS
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.replay import relative_error
from aotpack.runtime.targets import open_executor
from aotpack.targets.cuda.build.compiler import CudaCompiler
from aotpack.targets.cuda.build.lowerings import LOWERINGS
from aotpack.targets.cuda.run import executor
from aotpack.targets.cuda.run.gpu import ONNX_TYPES, Gpu, ort
from support import reference
from support.checkpoints import write_text_model

pytestmark = pytest.mark.slow


class WebGpu(Gpu):
    kind = "webgpu"
    driver = SimpleNamespace(capability=(9, 0), free_memory=lambda: 1 << 30, wait=lambda: None)

    def __init__(self, device):
        super().__init__(0)
        self.device = device

    def open_session(self, model, options, is_decoder):
        options.add_provider_for_devices([self.device], {})
        self.session = ort.InferenceSession(model, options, enable_fallback=0)
        return self.session, True

    def allocate(self, shape, dtype):
        memory = self.device.memory_info(ort.OrtDeviceMemoryType.DEFAULT)
        return ort.OrtValue.ortvalue_from_shape_and_type(
            list(shape), ONNX_TYPES[dtype], memory_info=memory
        )

    def allocate_pages(self, session, shape, dtype):
        return self.allocate(shape, dtype)  # WebGPU's buffers start as zeros

    def bind_inputs(self, binding, arrays):
        """A buffer each, since WebGPU's have no addresses."""
        buffers = {name: self.allocate(x.shape, x.dtype.name) for name, x in arrays.items()}

        def fill(arrays):
            for name, buffer in buffers.items():
                buffer.update_inplace(arrays[name])
                # Each time, since binding is what copies an input for a node on the host.
                binding.bind_ortvalue_input(name, buffer)

        return fill

    def read_rows(self, buffer, rows):
        reader = self.session.io_binding()
        self.bind_rows(reader, "output_0", buffer, rows)
        return reader.copy_outputs_to_cpu()[0]


@pytest.fixture(scope="module", autouse=True)
def webgpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
        ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
        gpu = WebGpu(next(d for d in ort.get_ep_devices() if d.ep_name == plugin.get_ep_name()))
        trivial = parser.parse_model(
            '<ir_version: 10, opset_import: ["": 21]> g (float[1] x) => (float[1] y) {y = Neg(x)}'
        )
        try:
            gpu.open_session(trivial.SerializeToString(), ort.SessionOptions(), is_decoder=False)
        except ort.capi.onnxruntime_pybind11_state.EPFail:
            pytest.skip("WebGPU has no Vulkan driver: install micromamba, and `make test-webgpu`")
        patch.setattr(executor, "open_gpu", lambda _: gpu)
        patch.setattr(executor, "_open_sampler", lambda *_: None)  # its kernel is CUDA's
        # Only CUDA has SwiGLU and RMSNormRotary. A rotary that is not ours is joined to nothing.
        patch.delitem(LOWERINGS, "gated_activation")
        patch.setitem(LOWERINGS, "apply_rotary_emb", partial(LOWERINGS["apply_rotary_emb"]))
        yield


@pytest.fixture
def package(checkpoint, tmp_path):
    """Built anew, since the shared ones have those two ops."""
    return lambda name, weights, target: build(
        checkpoint(name), target=target, weights=weights, output=tmp_path / "model.pkg"
    )


@pytest.mark.parametrize(("name", "weights"), [("llama", "f16"), ("qwen3", "int8")])
def test_a_mixed_batch_and_its_decode_steps_give_the_right_answers(name, weights, package):
    """Three requests are padded to four, and one crosses into a second block as it decodes."""
    path, rng = package(name, weights, "cuda"), np.random.default_rng(0)
    prompts = [rng.integers(3, 400, length).tolist() for length in (3, 20, 255)]
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5)
    with LLM(path, device="webgpu", max_model_len=300, max_num_batched_tokens=200) as llm:
        assert llm.device == "webgpu"
        outputs = [result.outputs[0] for result in llm.generate(prompts, params)]
    with LLM(path, device="cpu", max_model_len=300) as llm:
        for prompt, output in zip(prompts, outputs, strict=True):
            logits = llm.logits(prompt + output.token_ids[:-1])[len(prompt) - 1 :]
            logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
            errors = [
                (value - row[token]) / row.std()
                for top, row in zip(output.top_logprobs, logprobs, strict=True)
                for token, value in top.items()
            ]
            assert np.sqrt(np.square(errors).mean()) < ERROR_LIMITS["float16"]


def test_cache_groups_give_the_answer_of_one_group(tmp_path, monkeypatch):
    """Two layers write to one tensor, and the window's first block is freed and taken again."""
    source = write_text_model("qwen2", tmp_path / "model", max_position_embeddings=1024)
    prompt = np.random.default_rng(0).integers(3, 400, 766).tolist()
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5)

    def answer(name):
        path = build(source, target="cuda", weights="f16", output=tmp_path / name, verify=False)
        options = {"max_num_seqs": 1, "max_num_batched_tokens": 64}
        with LLM(path, device="webgpu", **options) as llm:
            return llm.stats().total_blocks, llm.generate(prompt, params)[0].outputs

    blocks, grouped = answer("grouped.pkg")
    monkeypatch.delattr(CudaCompiler, "takes_cache_groups")
    assert blocks == 4 + 3 and answer("whole.pkg") == (4, grouped)


def test_logits_equal_those_of_transformers(checkpoint, package):
    prompt = list(range(10, 50))
    opened = Package.open(package("llama", "f16", "cuda"))
    with LLM(opened, device="webgpu", max_model_len=64) as llm:
        logits = llm.logits(prompt)
    expected = reference.logits(checkpoint("llama"), prompt)
    assert relative_error(logits, expected, opened) < ERROR_LIMITS["float16"]


@pytest.mark.parametrize(
    "name", ["products", "lookups", "norms", "pointwise", "rotary", "experts", *RECURRENT_CASES]
)
def test_op_equals_its_reference(name, tmp_path):
    cases = CompiledCases([name], tmp_path / "case.pkg", target="cuda", weights="f16")
    cases.check(name, replace(cases.variants[0], device="webgpu"))


@pytest.mark.parametrize("name", ["products", "lookups"])
def test_int4_equals_its_reference(name, tmp_path):
    cases = CompiledCases([name], tmp_path / "case.pkg", target="cuda", weights="int4")
    cases.check(name, replace(cases.variants[0], device="webgpu"))


def test_a_window_counts_the_token_itself(tmp_path, monkeypatch):
    """Only which tokens are seen. Within a window, this kernel weighs equal scores unequally."""

    def sliding(case):
        inputs = {name: case.floats(name, 32) for name in "qkv"}
        inputs |= {name: case.graph.add_input(name, value) for name, value in PAGING.items()}
        settings = {"layer": 0, "head_dim": 32, "scale": 1.0, "window": 9, "softcap": 0.0}
        return [case.graph.add_op("paged_attention", 32, **inputs, **settings)]

    monkeypatch.setitem(CASES, "sliding", sliding)
    cases = CompiledCases(["sliding"], tmp_path / "case.pkg", target="cuda", weights="f16")
    zeros = np.zeros((32, 32))
    inputs = {"q": zeros, "k": zeros, "v": np.eye(32), "block_table": np.array([[0]])}
    inputs |= {"query_starts": np.array([[0], [32]]), "context_lengths": np.array([[32]])}
    options = EngineOptions(device="webgpu").for_executor()
    with closing(open_executor(cases.package, options)) as on_webgpu:
        on_webgpu.allocate_cache(1)
        (shares,) = on_webgpu.run("sliding", inputs)
    assert np.array_equal(shares > 0, np.tri(32) - np.tri(32, k=-9))
