"""A vision tower's outliers, on the targets that compute in float16."""

import json
import shutil

import numpy as np
import pytest
import torch

from aotpack.builder import Progress, VerificationError, build
from aotpack.builder.graph import Graph, Rows, Value
from aotpack.builder.passes.residual_streams import has_scaled_streams, scale_residual_streams
from aotpack.builder.verify import tolerance, tower
from aotpack.builder.verify.again import verify_against
from aotpack.builder.verify.picture import draw_picture
from aotpack.builder.weights import Matrix, Weight
from aotpack.runtime.package import Package
from aotpack.targets.cuda.build.lowerings import LOWERINGS
from support.checkpoints import edit_tensors
from support.vision_checkpoints import VISION_MODELS

slow = pytest.mark.slow
FIRST, LAST = "visual.blocks.0.", "visual.blocks.1."
WIDTH = 8


def loud_projection(tensors):
    """The last down projection gives values of about 300,000."""
    tensors[LAST + "mlp.up_proj.weight"] *= 64
    tensors[LAST + "mlp.down_proj.weight"] *= 512


def loud_sum(tensors):
    """Each of two branches fits float16, and their sum does not."""
    tensors[FIRST + "attn.proj.bias"][5] = tensors[FIRST + "mlp.down_proj.bias"][5] = 40_000


def loud_on_detail(tensors):
    """One channel answers to fine detail, with more than even a scaled stream holds."""
    signs = (-1.0) ** torch.arange(14)
    tensors["visual.patch_embed.proj.weight"][5] = 32768 * torch.outer(signs, signs)


@pytest.fixture
def planted(checkpoint, tmp_path):
    def plant(change):
        folder = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "model")
        settings = folder / "preprocessor_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"max_pixels": 10**6}))
        return edit_tensors(folder, change)

    return plant


def leave_unscaled(patch):
    patch.setattr("aotpack.builder.lowering.backend.scale_residual_streams", lambda graph: None)


def variant_of(path):
    (variant,) = Package.open(path).manifest["verification"]["variants"]
    return variant


@pytest.mark.parametrize(
    ("target", "weights", "change"),
    [
        ("cuda", "int8", loud_projection),
        pytest.param("cuda", "f16", loud_projection, marks=slow),
        pytest.param("cuda", "int4", loud_projection, marks=slow),
        pytest.param("cuda", "f16", loud_sum, marks=slow),
        pytest.param("xpu", "int8", loud_projection, marks=slow),
        pytest.param("xpu", "f16", loud_sum, marks=slow),
    ],
)
def test_a_tower_with_outliers_equals_transformers(target, weights, change, planted, tmp_path):
    path = build(planted(change), target=target, weights=weights, output=tmp_path / "a.pkg")
    variant = variant_of(path)
    assert variant["limit"] == 0.02 and variant["tower"]["compilation_error"] < 0.005
    assert variant["tower"]["pixels"] > 500_000


@slow
@pytest.mark.parametrize("change", [loud_projection, loud_sum])
@pytest.mark.parametrize("target", ["cuda", "xpu"])
def test_unscaled_those_outliers_overflow(target, change, planted, tmp_path, monkeypatch):
    """As in an older package, which a later verification must not take for a scaled one."""
    model = planted(change)
    with monkeypatch.context() as patch:
        leave_unscaled(patch)
        path = build(model, target=target, weights="f16", output=tmp_path / "a.pkg", verify=False)
    with pytest.raises(VerificationError, match="overflows"):
        verify_against(Package.open(path), str(model), Progress())


@slow
def test_a_scaled_package_passes_verification_again(planted, tmp_path):
    model = planted(loud_projection)
    path = build(model, target="xpu", weights="f16", output=tmp_path / "a.pkg", verify=False)
    (variant,) = verify_against(Package.open(path), str(model), Progress())["variants"]
    assert variant["tower"]["compilation_error"] < 0.005


@slow
@pytest.mark.parametrize("target", ["cuda", "xpu"])
def test_overflow_on_the_large_picture_alone_is_refused(target, planted, tmp_path, monkeypatch):
    model, options = planted(loud_on_detail), {"target": target, "weights": "f16"}
    with pytest.raises(VerificationError, match="overflows"):
        build(model, output=tmp_path / "a.pkg", **options)
    monkeypatch.setattr(tower, "draw_large_picture", draw_picture)
    build(model, output=tmp_path / "a.pkg", **options)


@slow
def test_a_tower_that_is_wrong_only_far_from_the_corner_is_refused(planted, tmp_path, monkeypatch):
    right = LOWERINGS["rotary_table"]

    def clipped(g, node, positions, **arguments):
        """The small picture is 16 patches wide."""
        if positions.meta["value"].width != 2:
            return right(g, node, positions, **arguments)
        near = g.op("Min", g.value(positions), g.constant(20, torch.int32))
        with monkeypatch.context() as patch:
            value = g.value
            patch.setattr(g, "value", lambda x, *a: near if x is positions else value(x, *a))
            return right(g, node, positions, **arguments)

    monkeypatch.setitem(LOWERINGS, "rotary_table", clipped)
    with pytest.raises(VerificationError, match=r"on a picture of \d+ pixels, the vision tower"):
        build(planted(lambda _: None), target="cuda", weights="f16", output=tmp_path / "a.pkg")


@slow
def test_a_reference_too_large_for_memory_takes_the_picture_too(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("aotpack.builder.verify.reference.usable_memory", lambda: 0)
    path = build(checkpoint("qwen3_vl"), target="cuda", output=tmp_path / "a.pkg")
    assert "a layer at a time" in Package.open(path).manifest["verification"]["reference"]
    assert variant_of(path)["tower"]["compilation_error"] < 0.005


def test_the_tolerance_rounds_an_outlier_as_a_scaled_stream_does():
    rounded = tolerance._output("float16", None, None, torch.tensor([2049.0, 2049.0 * 128]))
    assert rounded.tolist() == [2048, 2048 * 128]


@slow
@pytest.mark.parametrize("name", [*VISION_MODELS, "qwen3_5"])
def test_each_familys_tower_is_scaled_and_its_decoder_is_not(name, package):
    built = Package.open(package(name, "f16", "cuda"))
    assert has_scaled_streams(built.json("graphs/vision.json"))
    assert not has_scaled_streams(built.json("graphs/decoder.json"))


@slow
@pytest.mark.parametrize(("target", "weights"), [("cuda", "bf16"), ("xpu", "f32"), ("cpu", "int8")])
def test_wider_arithmetic_pays_for_neither_scaling_nor_the_picture(target, weights, package):
    built = Package.open(package("qwen2_5_vl", weights, target))
    assert not has_scaled_streams(built.json("graphs/vision.json"))
    assert not any("tower" in variant for variant in built.manifest["verification"]["variants"])


def blocks(last):
    """Its values are so small that each epsilon counts. `last` reads the stream."""
    random, graph = torch.Generator().manual_seed(0), Graph()

    def weight(*shape):
        return Weight.of("w", torch.randn(shape, generator=random) / 30)

    def linear(x):
        matrix = Matrix((weight(WIDTH, WIDTH),))
        return graph.add_op("linear", WIDTH, x=x, weight=matrix, bias=weight(WIDTH))

    def norm(x):
        return graph.add_op("rms_norm", WIDTH, x=x, weight=weight(WIDTH), epsilon=0.01)

    x = graph.add_input("x", Value(Rows("tokens", 2), WIDTH))
    first, shared = linear(x), linear(x)
    stream = graph.add_op("add", WIDTH, x=first, other=linear(norm(first)))
    for other in (x, shared, weight(WIDTH)):
        stream = graph.add_op("add", WIDTH, x=stream, other=other)
    pairs = graph.add_regroup(stream, 2 * WIDTH)
    wide = graph.add_op(
        "layer_norm", 2 * WIDTH, x=pairs, weight=weight(2 * WIDTH), bias=None, epsilon=0.01
    )
    readers = {"norm": norm, "linear": linear, "output": lambda x: x}
    graph.output([wide, shared, norm(shared), readers[last](stream)])
    return graph


@pytest.mark.parametrize(("last", "share"), [("norm", 1 / 16), ("linear", 1), ("output", 1)])
def test_only_a_stream_that_norms_alone_read_is_scaled_and_no_result_changes(last, share):
    graph, inputs = blocks(last), {"x": torch.linspace(-0.1, 0.1, 4 * WIDTH).view(4, WIDTH)}
    before, after = {}, {}
    expected = graph.evaluate(inputs, before.__setitem__)
    scale_residual_streams(graph)
    graph.lint()
    for result, wanted in zip(graph.evaluate(inputs, after.__setitem__), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-6)
    for node in graph.calls("add"):
        np.testing.assert_allclose(after[node], before[node] * share, rtol=1e-6)
