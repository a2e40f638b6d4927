"""The function that the executables are compiled from, with its Pallas kernels interpreted."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from jax._src import tpu_custom_call
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax._src.pallas.mosaic.interpret.utils import to_range
from jax._src.state.types import BitcastTransform, ReshapeTransform
from jax.experimental.pallas import tpu as pltpu

from aotpack.builder import build, ops
from aotpack.builder.conformance import attention_cases, op_cases
from aotpack.runtime import LLM
from aotpack.targets.tpu import TARGET
from aotpack.targets.tpu.build import kernels, pages
from aotpack.targets.tpu.build.compiler import TpuCompiler
from aotpack.targets.tpu.build.context import Kernels
from aotpack.targets.tpu.build.lowerings import LOWERINGS
from aotpack.targets.tpu.build.stablehlo import LoweredModel
from aotpack.targets.tpu.run.executor import TpuExecutor
from support import reference


@pytest.fixture
def mended_interpreter(monkeypatch):
    """JAX's interpreter cannot read through a reshape or a bitcast, nor make a masked store to
    part of a buffer. The kernel does all three."""
    read, swap = interpreter.get, interpreter.swap

    def read_through_views(token, device, core, space, buffer, transforms, *rest, **keywords):
        transforms, later = list(transforms), []
        while any(isinstance(t, ReshapeTransform | BitcastTransform) for t in transforms):
            later.append(transforms.pop())
        token, x = read(token, device, core, space, buffer, tuple(transforms), *rest, **keywords)
        for transform in reversed(later):
            match transform:
                case ReshapeTransform():
                    x = x.reshape(transform.shape)
                case BitcastTransform():  # a TPU packs neighbouring rows into a word
                    x = x.mT.copy().view(transform.dtype).mT
                case _:
                    x = x[to_range([jax.tree.map(int, transform)])]
        return token, x

    def swap_unmasked(*arguments, **keywords):
        *place, values, mask = arguments
        if mask is not None:
            values = np.where(mask, values, read(*place)[1])
        return swap(*place, values, None, **keywords)

    read_through_views.__wrapped__ = read.__wrapped__
    monkeypatch.setattr(interpreter, "get", read_through_views)
    monkeypatch.setattr(interpreter, "swap", swap_unmasked)


@pytest.fixture
def interpreted(monkeypatch, check_route_only, mended_interpreter):
    """Makes `--device cpu` run the Pallas path of the model last built, on a cache of NaN."""
    models, write, allocate = [], LoweredModel.write, TpuExecutor.allocate_cache

    def remember(model, *arguments):
        models.append(model)
        return write(model, *arguments)

    def allocate_stale(self, blocks):
        allocate(self, blocks)
        for cache in self._caches.values():
            cache[:] = [pages + np.nan for pages in cache]

    def load(self, program, bucket):
        function, shapes = models[-1].function(
            program, bucket, self._mesh, self._blocks, True, Kernels.ALL
        )
        with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams()):
            traced = function.trace(*shapes)
            assert "pallas_call" in str(traced.jaxpr)
            compiled = traced.lower().compile()

        def execute_sharded(arguments):
            results = jax.block_until_ready(compiled(*arguments))
            shards = [[shard.data for shard in x.addressable_shards] for x in results]
            return SimpleNamespace(disassemble_into_single_device_arrays=lambda: shards)

        return SimpleNamespace(execute_sharded=execute_sharded)

    monkeypatch.setattr(LoweredModel, "write", remember)
    monkeypatch.setattr(TpuExecutor, "open_devices", lambda *_: ("cpu", jax.devices("cpu")[:1]))
    monkeypatch.setattr(TpuExecutor, "cache_dtype", lambda _, layer: layer["dtype"])
    monkeypatch.setattr(TpuExecutor, "allocate_cache", allocate_stale)
    monkeypatch.setattr(TpuExecutor, "load", load)


def test_the_kernel_equals_the_reference(interpreted, check_cases):
    check_cases(["wide_attention"], "f32", token_buckets="160")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "heads", "kv_heads", "head_dim"),
    [("bf16", 6, 2, 24), ("f32", 9, 3, 64), ("f32", 5, 5, 128)],
)
def test_the_kernel_equals_the_reference_with_padded_heads(
    interpreted, check_cases, monkeypatch, weights, heads, kv_heads, head_dim
):
    case = partial(attention_cases._paged_attention, sizes=(heads, kv_heads, head_dim))
    monkeypatch.setitem(op_cases.CASES, "x", case)
    check_cases(["x"], weights, token_buckets="160")


@pytest.mark.slow
def test_the_kernel_equals_the_reference_with_wide_heads(interpreted, check_cases, wide_heads):
    check_cases([wide_heads], "bf16", token_buckets="160")


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["f32", "bf16"])
def test_the_experts_kernel_equals_the_reference(
    interpreted, check_cases, experts_of_whole_lanes, weights
):
    check_cases([experts_of_whole_lanes], weights, encoder_buckets="8,104")


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["f32", "bf16"])
@pytest.mark.parametrize("name", ["encoder_attention", "biased_encoder_attention"])
def test_the_encoders_kernel_equals_the_reference(interpreted, check_cases, name, weights):
    check_cases([name], weights)


@pytest.mark.parametrize(
    ("lengths", "window"),
    [
        ([3, 509, 200, 1, 600, 64], 0),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [([512], 0), ([2100], 0), ([30, 2070], 70), ([30, 2070], 514)]
        ),
    ],
)
def test_the_encoders_kernel_spans_tiles(lengths, window):
    q, k, v = torch.randn(3, 2100, 16, generator=torch.Generator().manual_seed(0))
    k, v, used = k[:, :8], v[:, :8], sum(lengths)
    bounds = torch.tensor([0, *lengths]).cumsum(0).int()
    rows = (x[:used] for x in (q, k, v))
    expected = ops.biased_encoder_attention(*rows, bounds[:, None], 8, 0.4, window, None)
    arrays = *(x.numpy() for x in (q, k, v)), np.pad(bounds.numpy(), (0, 9 - len(bounds)))
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams()):
        result = np.asarray(kernels.encoder_attention(*arrays, 8, 0.4, np.float32, window))
    np.testing.assert_allclose(result[:used], expected, atol=2e-5)
    assert not result[used:].any()


@pytest.mark.slow
@pytest.mark.parametrize("most_visits", [1 << 15, 50])
@pytest.mark.parametrize("lengths", [[100, 1948, 2048, 500], [100, 1949, 2047, 500]])
def test_short_and_long_texts_share_a_large_bucket(lengths, most_visits, monkeypatch):
    """A tile that holds the ends of two texts visits both. With few visits in all, long texts get
    the loop."""
    monkeypatch.setattr(kernels, "_SPLASH_VISITS", most_visits)
    q, k, v = torch.randn(3, 4608, 8, generator=torch.Generator().manual_seed(0))
    bounds, used = torch.tensor([0, *lengths]).cumsum(0).int(), sum(lengths)
    expected = ops.mm_encoder_attention(q[:used], k[:used], v[:used], bounds[:, None], 8, 0.4)
    arrays = (x.numpy() for x in (q, k, v, bounds))
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams()):
        result = kernels.encoder_attention.__wrapped__(*arrays, 8, 0.4, np.float32)
    np.testing.assert_allclose(result[:used], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("rows", "tables"), [(4096, {"8x8"}), (65536, {"128x4", "128x128"}), (262144, {"512x4"})]
)
def test_the_encoders_tables_of_visits_fit_in_smem(rows, tables):
    """The default buckets give Qwen-VL's tower 65,536 rows, and SmolVLM's 262,144."""
    x, bounds = jax.ShapeDtypeStruct((rows, 64), "float32"), np.zeros(9, np.int32)
    traced = kernels.encoder_attention.trace(x, x, x, bounds, 64, 1.0, "bfloat16")
    found = re.findall(r"Ref<smem>{i32\[1,(\d+),(\d+)\]}", str(traced.jaxpr))
    assert set(map("x".join, found)) == tables


@pytest.fixture
def mosaic_modules(monkeypatch):
    """Gives the text of each kernel that JAX lowers for libtpu from a case."""
    texts, serialize = [], tpu_custom_call._lower_mosaic_module_to_asm

    def remember(module, **keywords):
        texts.append(str(module))
        return serialize(module, **keywords)

    def lower(name, weights, **options):
        options = {option.name: option.default for option in TARGET.options} | options
        graphs = {name: op_cases.make_case(name, weights).graph}
        model = LoweredModel(graphs, TpuCompiler(weights, options, LOWERINGS))
        texts.clear()
        model.export(*model.buckets()[0], 40, "TPU v5 lite", Kernels.ALL)
        return list(texts)

    monkeypatch.setattr(tpu_custom_call, "_lower_mosaic_module_to_asm", remember)
    return lower


def test_wide_heads_need_no_strided_load(mosaic_modules, wide_heads):
    """Mosaic has one only for rows of 128."""
    narrow, wide = (mosaic_modules(name, "bf16") for name in ("grouped_attention", wide_heads))
    assert ["strided_load" in text for text in narrow + wide] == [True] * 3 + [False] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "shards"), [("f32", 1), ("bf16", 5), ("int8", 1)])
def test_jax_lowers_a_kernel_wherever_one_applies(
    mosaic_modules, experts_of_whole_lanes, weights, shards
):
    names = "encoder_attention", "biased_encoder_attention", "gated_experts", experts_of_whole_lanes
    found = [bool(mosaic_modules(name, weights, tensor_parallel_size=shards)) for name in names]
    assert found == [True, True, False, weights != "int8"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_a_whole_model_equals_transformers(name, interpreted, checkpoint, tmp_path):
    """Gemma 3's layers share their pages, and its last step comes after a block was freed."""
    source, ids = checkpoint(name), list(range(3, 73))
    options = {"token_buckets": "32"}
    path = tmp_path / "model.pkg"
    build(source, target="tpu", weights="f32", output=path, target_options=options, verify=False)
    with LLM(path, device="cpu", max_num_batched_tokens=23, max_num_seqs=1) as llm:
        np.testing.assert_allclose(llm.logits(ids), reference.logits(source, ids), atol=2e-4)


@pytest.mark.parametrize(
    ("given", "padded"), [((1, 128), (1, 128)), ((3, 64), (4, 128)), ((10, 130), (16, 256))]
)
def test_heads_are_padded_to_the_nearest_shape_that_the_kernel_takes(given, padded):
    assert pages.padded_heads(*given) == padded
