"""What a build puts in a package, and what it refuses."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from aotpack.builder import build
from aotpack.builder.conformance import attention_cases, op_cases
from aotpack.builder.errors import BuildError
from aotpack.builder.forecast.stages import forecast
from aotpack.builder.graph import Graph, Rows, Value
from aotpack.builder.lowering.backend import Backend
from aotpack.builder.progress import Progress
from aotpack.builder.weights import Matrix, Weight
from aotpack.runtime.errors import OptionError
from aotpack.runtime.package import Package
from aotpack.targets.tpu.build import libtpu, topology
from aotpack.targets.tpu.build.stablehlo import LoweredModel
from aotpack.targets.tpu.run import modules
from aotpack.targets.tpu.run.index import INDEX


def buckets_of(package):
    return package.json(INDEX)["programs"]["decoder"]["buckets"]


def text_of(package, member):
    return str(modules.parse(bytes(package.view(member))))


@pytest.mark.parametrize(
    ("fixture", "name", "kind", "tokens"),
    [
        ("v5e_package", "v5e:1x1", "TPU v5 lite", [16, 512]),
        ("sharded_v6e_package", "v6e:2x2", "TPU v6 lite", [512]),
    ],
)
@pytest.mark.libtpu
def test_each_bucket_has_an_executable_from_libtpu(request, fixture, name, kind, tokens):
    package = Package.open(request.getfixturevalue(fixture))
    assert f"TFRT {kind}" in package.manifest["target_settings"]["libtpu"]
    (variant,) = package.manifest["verification"]["variants"]
    assert variant["name"] == name and variant["compilation_error"] < variant["limit"]
    assert [bucket["sizes"]["tokens"] for bucket in buckets_of(package)] == tokens
    for bucket in buckets_of(package):
        assert bucket["executable"].endswith(".pjrt")
        executable = bytes(package.view(bucket["executable"]))
        assert b"ragged_paged_attention_kernel" in executable and b"/libtpu_" in executable
        pallas, plain = (text_of(package, bucket[route]) for route in ("pallas", "plain"))
        assert "tpu_custom_call" in pallas and "tpu_custom_call" not in plain
        donated = pallas.count("tf.aliasing_output") + pallas.count("jax.buffer_donor")
        assert donated == len(package.json(INDEX)["programs"]["decoder"]["cache"]) > 0


@pytest.mark.libtpu
def test_a_package_holds_no_path_of_this_machine(v5e_package):
    content = v5e_package.read_bytes()
    for folder in (sys.prefix, Path(libtpu.__file__).parent, v5e_package.parent, "/aotpack-"):
        assert os.fsencode(folder) not in content


@pytest.mark.libtpu
def test_shards_exchange_only_sums_and_logits(sharded_v6e_package):
    package = Package.open(sharded_v6e_package)
    text = text_of(package, buckets_of(package)[0]["pallas"])
    assert text.count("stablehlo.all_reduce") == 1 + 2 * 2  # the embedding, and two for a layer
    assert text.count("stablehlo.all_gather") == 1


def test_int8_stays_int8_and_tied_weights_are_stored_once(sharded_v6e_package):
    arrays = Package.open(sharded_v6e_package).json(INDEX)["weights"]
    levels = [array for array in arrays if array["dtype"] == "int8"]
    assert len(levels) == 1 + 2 * 4 and all(array["split"] for array in levels)


@pytest.mark.slow
@pytest.mark.libtpu
def test_builds_repeat(v5e_package, checkpoint, tmp_path):
    options = Package.open(v5e_package).manifest["target_options"]
    path = tmp_path / "again.pkg"
    build(checkpoint("qwen2"), target="tpu", weights="f32", output=path, target_options=options)
    assert Package.open(path).manifest["members"] == Package.open(v5e_package).manifest["members"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "heads", "kv_heads", "head_dim"),
    [
        ("f32", 32, 32, 96),
        ("bf16", 28, 4, 128),
        ("bf16", 40, 10, 128),
        ("bf16", 8, 4, 256),
        ("bf16", 16, 2, 512),
    ],
)
@pytest.mark.libtpu
def test_libtpu_takes_the_head_shapes_of_real_models(
    check_cases, monkeypatch, weights, heads, kv_heads, head_dim
):
    case = partial(attention_cases._paged_attention, sizes=(heads, kv_heads, head_dim))
    monkeypatch.setitem(op_cases.CASES, "x", case)
    check_cases(["x"], weights, kv_cache_memory="1G")


def one_product(outputs, inputs, weight_format):
    graph = Graph()
    x = graph.add_input("x", Value(Rows("tokens"), inputs))
    unreadable = Matrix((Weight("w", (outputs, inputs), read=None),), weight_format)
    graph.output([graph.add_op("linear", outputs, x=x, weight=unreadable, bias=None)])
    return {"product": graph}


def compiler_for(weights, **options):
    return Backend("tpu", weights, options, Progress()).compiler


def test_a_model_too_large_is_refused_with_the_figures_before_its_weights_are_read():
    graphs = one_product(1 << 17, 80 << 10, "bf16")
    with pytest.raises(BuildError, match=r"fit v5e:1x1.* \(weights 20.0 GiB\), and has 15.8 GiB"):
        compiler_for("bf16").check(graphs)
    with pytest.raises(BuildError, match=r"10.0 GiB, cache 8.0 GiB.* --kv-cache-memory 5888M"):
        compiler_for("int8", kv_cache_memory="8G").check(graphs)
    compiler_for("int8", kv_cache_memory="5888M").check(graphs)
    compiler_for("int8").check(graphs)
    compiler_for("bf16", topology="v6e").check(graphs)
    compiler_for("bf16", tensor_parallel_size=4).check(graphs)


def test_int4_takes_half_the_bytes_of_int8_in_the_file_and_on_the_chip():
    sizes = {}
    for weights in ("int8", "int4"):
        file = LoweredModel(one_product(512, 1024, weights), compiler_for(weights)).weights
        assert file.bytes_per_shard(1) == file.size
        sizes[weights] = file.size * 8 / (512 * 1024)
    assert sizes == {"int8": 8.25, "int4": 4.375}


@pytest.mark.parametrize(
    ("name", "weights", "shards", "version"),
    [
        ("products", "int8", 4, 1),
        ("products", "int4", 1, 2),
        ("gated_delta", "f32", 1, 1),
        ("gated_delta", "f32", 2, 2),
        ("grouped_attention", "bf16", 1, 1),
        ("heads of 256", "f32", 1, 1),
        ("heads of 256", "bf16", 1, 2),
    ],
)
def test_only_what_the_first_runtime_would_misread_gets_the_second_layout(
    name, weights, shards, version, wide_heads
):
    graphs = {name: op_cases.make_case(name, weights).graph}
    model = LoweredModel(graphs, compiler_for(weights, tensor_parallel_size=shards))
    assert model.index["version"] == version


def test_a_plugins_attention_gets_the_usual_layout_of_the_cache(wide_heads):
    compiler = compiler_for("bf16")
    compiler.lowerings["paged_attention"] = partial(compiler.lowerings["paged_attention"])
    model = LoweredModel({"x": op_cases.make_case(wide_heads, "bf16").graph}, compiler)
    assert not any(layer["by_head"] for layer in model.index["programs"]["x"]["cache"])


def test_a_forecast_counts_the_caches_padding(checkpoint):
    found = forecast(checkpoint("qwen2"), target="tpu").formats["f32"]
    assert found.cache_per_token == 2 * 2 * 2 * 128 * 4  # two layers of two KV heads


def test_the_chips_divide_a_scans_state():
    graphs = {"x": op_cases.make_case("gated_delta", "f32").graph}
    whole, half = (
        LoweredModel(graphs, compiler_for("f32", tensor_parallel_size=n)).state_bytes_per_shard()
        for n in (1, 2)
    )
    assert whole == 2 * half == 64 * 4 * (20 + 40) * 168


def test_an_encoder_gets_a_bucket_for_its_longest_text_and_all_of_its_rows():
    graph = Graph()
    positions = graph.add_input("positions", Value(Rows("tokens"), 1, "int32", 1030))
    chosen = graph.add_input("output_rows", Value(Rows("outputs"), 1, "int32"))
    graph.output([graph.add_op("select_rows", 1, x=positions, indices=chosen)])
    model = LoweredModel({"encoder": graph}, compiler_for("f32", token_buckets="16,512"))
    sizes = [bucket["sizes"] for _, bucket in model.buckets()]
    assert sizes == [{"tokens": count, "outputs": count} for count in (16, 512, 1032)]


@pytest.mark.slow
@pytest.mark.libtpu
def test_the_programs_count_toward_the_fit(check_cases, monkeypatch):
    monkeypatch.setitem(topology.CHIPS, "v5e", topology.Chip("TPU v5 lite", 8000))
    with pytest.raises(BuildError, match=r"does not fit.*weights .*programs \d"):
        check_cases(["norms"], "f32")


def compile_a_product(name, outputs, weights):
    compiler = compiler_for(weights, encoder_buckets="16")
    model = LoweredModel(one_product(outputs, 4096, weights), compiler)
    module = model.export(*model.buckets()[0])
    return libtpu.compile_module(name, module, topology.Topology("v5e", "1x1"), 1)


@pytest.mark.slow
@pytest.mark.libtpu
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_libtpu_scales_levels_inside_the_product(weights):
    compiled = compile_a_product("fits", 1 << 15, weights)
    assert compiled.working_bytes < 4 << 20  # the matrix in bfloat16 would be 256 MiB


@pytest.mark.slow
@pytest.mark.libtpu
def test_libtpu_refuses_what_cannot_fit():
    with pytest.raises(BuildError, match=r"huge does not fit v5e:1x1: .*15\.75G"):
        compile_a_product("huge", 5 << 20, "int8")


def test_libtpu_is_told_not_to_ask_the_network_and_its_death_is_reported(monkeypatch):
    environments, start = [], subprocess.Popen

    def start_a_stand_in(command, env, **keywords):
        environments.append(env)
        return start([sys.executable, "-c", "raise SystemExit('no such chip')"], **keywords)

    monkeypatch.setattr(subprocess, "Popen", start_a_stand_in)
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "0")
    with pytest.raises(BuildError, match=r"cannot compile m for v6e:1x1: status 1\. no such chip"):
        libtpu.compile_module("m", b"", topology.Topology("v6e", "1x1"), 1)
    (environment,) = environments
    assert (environment["TPU_SKIP_MDS_QUERY"], environment["JAX_PLATFORMS"]) == ("1", "cpu")
    assert {"TPU_ACCELERATOR_TYPE", "TPU_WORKER_HOSTNAMES", "TPU_WORKER_ID"} <= environment.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topology": "v4"}, "--topology must be v5e or v6e"),
        ({"topology": "v5e:4x4"}, "--topology must be"),
        ({"topology": "v5e:"}, "--topology must be"),
        ({"topology": "v6e:1x1", "tensor_parallel_size": 2}, "needs more chips than the 1"),
        ({"tensor_parallel_size": 16}, "needs more chips than the 8"),
        ({"tensor_parallel_size": 0}, "--tensor-parallel-size must be a positive"),
        ({"token_buckets": "16,,32"}, "--token-buckets must be multiples of 8"),
        ({"encoder_buckets": "0"}, "--encoder-buckets must be"),
        ({"max_num_seqs": 2}, "--max-num-seqs must be at least 64"),
        ({"kv_cache_memory": "lots"}, "--kv-cache-memory must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(OptionError, match=message):
        compiler_for("int8", **options)
