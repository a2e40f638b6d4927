"""What a build puts in a package, and what it refuses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from aotpack.builder import build
from aotpack.builder.conformance import op_cases
from aotpack.builder.errors import BuildError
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
    [("f32", 32, 32, 96), ("bf16", 28, 4, 128), ("bf16", 40, 10, 128), ("bf16", 8, 4, 256)],
)
@pytest.mark.libtpu
def test_libtpu_takes_the_head_shapes_of_real_models(
    check_cases, monkeypatch, weights, heads, kv_heads, head_dim
):
    monkeypatch.setitem(op_cases.CASES, "x", op_cases._paged_attention(heads, kv_heads, head_dim))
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
    with pytest.raises(BuildError, match=r"weights 10.0 GiB, cache 8.0 GiB"):
        compiler_for("int8", kv_cache_memory="8G").check(graphs)
    compiler_for("int8").check(graphs)
    compiler_for("bf16", topology="v6e").check(graphs)
    compiler_for("bf16", tensor_parallel_size=4).check(graphs)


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


@pytest.mark.slow
@pytest.mark.libtpu
def test_libtpu_scales_int8_inside_the_product_and_refuses_what_cannot_fit():
    compiler, exported = compiler_for("int8", encoder_buckets="16"), []
    for name, outputs in (("fits", 1 << 15), ("huge", 5 << 20)):
        model = LoweredModel(one_product(outputs, 4096, "int8"), compiler)
        exported.append((name, model.export(*model.buckets()[0])))
    results = libtpu.compile_modules(exported, topology.Topology("v5e", "1x1"), 1)
    assert next(results).working_bytes < 4 << 20  # the matrix in bfloat16 would be 256 MiB
    with pytest.raises(BuildError, match=r"huge does not fit v5e:1x1: .*15\.75G"):
        next(results)


def test_libtpu_is_told_not_to_ask_the_network_and_its_death_is_reported(monkeypatch):
    environments, start = [], subprocess.Popen

    def start_a_stand_in(command, env, **keywords):
        environments.append(env)
        return start([sys.executable, "-c", "raise SystemExit('no such chip')"], **keywords)

    monkeypatch.setattr(subprocess, "Popen", start_a_stand_in)
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "0")
    with pytest.raises(BuildError, match=r"cannot compile m for v6e:1x1: status 1\. no such chip"):
        list(libtpu.compile_modules([("m", b"")], topology.Topology("v6e", "1x1"), 1))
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
