"""Rotated integer layers on inputs that are hard for them, and variants that few CPUs can run."""

import logging
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

from aotpack.builder import build
from aotpack.builder.conformance.op_case import OpCase
from aotpack.builder.conformance.op_cases import CASES, make_case
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.graph import matrix_of
from aotpack.builder.lowering import backend
from aotpack.builder.lowering.backend import find_lowerings
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.forms import Forms, ops_marked
from aotpack.builder.quantization.rotation import rotate, unrotate
from aotpack.builder.verify.again import verify_against
from aotpack.builder.weights import Matrix, Weight
from aotpack.runtime import LLM, PackageError
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import open_executor
from support.c_library import LibraryError, Model, unpack
from support.checkpoints import edit_tensors, write_text_model
from support.instruction_sets import is_x86, with_emulated_avx512, with_variants

INPUTS = 4096 + 512 + 16 + 5  # a second span, several runs, and columns that fill none
RANDOM = torch.Generator().manual_seed(0)
GAUSSIAN = torch.randn(40, INPUTS, generator=RANDOM)
# Once rotated, each of these is as large as it can be everywhere, or in one pair of every 32.
PATTERNS = torch.stack(
    [
        torch.ones(INPUTS),
        -torch.ones(INPUTS),
        torch.randn(INPUTS, generator=RANDOM).sign(),
        (torch.arange(INPUTS) % 32 < 2).float(),
        (torch.arange(INPUTS) % 4 < 2).float(),
    ]
)
WEIGHTS = torch.cat([GAUSSIAN, unrotate(PATTERNS)])
READERS_OF_NORMS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
on_x86 = pytest.mark.skipif(not is_x86(), reason="it emulates other x86 CPUs")


def wide_layers(case):
    x, ids = case.floats("x", INPUTS), case.integers("ids", 1, len(WEIGHTS))
    int8, int4 = (Matrix((Weight.of(name, WEIGHTS),), name) for name in ("int8", "int4"))
    return [
        *(
            case.graph.add_op("linear", len(WEIGHTS), x=x, weight=w, bias=None)
            for w in (int8, int4)
        ),
        case.graph.add_op("embedding", INPUTS, ids=ids, weight=int8),
    ]


@pytest.fixture(scope="module", autouse=True)
def wide_case():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(CASES, "wide", wide_layers)
        yield


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "wide.pkg"
    with with_emulated_avx512():
        return CompiledCases(["wide"], path, target="cpu", weights="int8")


def results(compiled, variant, x):
    inputs = {"x": x.numpy(), "ids": np.arange(len(x), dtype=np.int32)[:, None] % len(WEIGHTS)}
    options = EngineOptions(device=variant.device).for_executor()
    with closing(open_executor(compiled.package, options)) as executor:
        return [torch.from_numpy(result) for result in executor.run("wide", inputs)]


def rounded(weight_format):
    return Matrix((Weight.of("w", WEIGHTS),), weight_format, rotated=True).values()


@pytest.mark.parametrize("width", [1, 15, 16, 70, 576, INPUTS])
def test_the_rotation_keeps_products_and_can_be_undone(width):
    x = GAUSSIAN[:, :width]
    torch.testing.assert_close(rotate(x) @ rotate(x).T, x @ x.T, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(unrotate(rotate(x)), x)


def test_the_rotation_gathers_no_rows_mean_in_one_column():
    assert rotate(torch.ones(4096)).abs().max() < 5  # with no signs, it is 64


def test_the_kernels_rotate_as_the_builder_does(compiled):
    for variant in compiled.variants:
        *_, looked_up = results(compiled, variant, WEIGHTS)
        torch.testing.assert_close(looked_up, rounded("int8"), rtol=0, atol=2e-5)


def test_no_sum_overflows_when_weights_and_inputs_line_up(compiled):
    x = unrotate(PATTERNS)
    for variant in compiled.variants:
        for result, name in zip(results(compiled, variant, x), ("int8", "int4"), strict=False):
            expected = x @ rounded(name).T
            error = (result - expected).abs().amax(dim=1) / expected.abs().amax(dim=1)
            assert error.max() < 0.02, (variant.name, name)


@pytest.mark.parametrize("size", [1, 300, 10_000])
@pytest.mark.parametrize("column", [7, 4100])
def test_a_huge_activation_adds_nothing_to_the_relative_error(size, column, compiled):
    """With a scale for each 64 and no rotation, one of 300 makes the error 0.016 to 0.018."""
    x = torch.randn(30, INPUTS, generator=torch.Generator().manual_seed(1))
    x[:, column] = size
    expected = x @ GAUSSIAN.T
    for variant in compiled.variants:
        error = results(compiled, variant, x)[0][:, : len(GAUSSIAN)] - expected
        assert error.norm() < 0.014 * expected.norm(), variant.name


@pytest.mark.parametrize("overriding", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_channels_that_a_norm_makes_loud_cost_little(overriding, tmp_path, monkeypatch):
    """The layers' columns are as much smaller, so the model is the same. Without smoothing, it
    fails verification."""

    def enlarge(tensors):
        for name, x in tensors.items():
            if name.endswith(("layernorm.weight", "model.norm.weight")):
                x[3] *= 500
            elif name.split(".")[-2] in (*READERS_OF_NORMS, "lm_head"):
                x[:, 3] /= 500

    def with_an_override(target, warn):
        lowerings, providers = find_lowerings(target, warn)
        return lowerings | {"linear": partial(lowerings["linear"])}, providers

    if overriding:
        monkeypatch.setattr(backend, "find_lowerings", with_an_override)
    model = write_text_model("llama", tmp_path / "llama", tie_word_embeddings=False)
    package = Package.open(build(edit_tensors(model, enlarge), output=tmp_path / "loud.pkg"))
    assert ("linear" in ops_marked("rotated", package)) != overriding
    assert overriding or package.manifest["verification"]["kl_divergence"] < 0.02


def test_a_loud_norm_leaves_a_tied_embedding_its_precision():
    case, table = OpCase("tied", "int8"), GAUSSIAN[:, :1024]
    matrix, loud = Matrix((Weight.of("table", table),), "int8"), torch.ones(1024)
    loud[:4] = 500
    op = case.graph.add_op
    rows = op("embedding", 1024, ids=case.integers("ids", 1, len(table)), weight=matrix)
    normed = op("rms_norm", 1024, x=rows, weight=Weight.of("norm", loud), epsilon=1e-6)
    head = op("linear", len(table), x=normed, weight=matrix, bias=None)
    Forms(rotated_for={"embedding", "linear"}).apply({"tied": case.graph})
    assert matrix_of(head) == matrix_of(rows)
    assert matrix_of(head).smoothing.values().min() < 0.2
    assert (matrix_of(head).values() - table).norm() < 0.012 * table.norm()


@pytest.mark.slow
def test_verifying_again_rounds_patches_and_experts_as_the_build_did(checkpoint, tmp_path):
    source = checkpoint("qwen3_vl_moe")
    with with_variants("portable"):
        package = Package.open(build(source, output=tmp_path / "x.pkg"))
    again = verify_against(package, str(source), Progress())
    assert again["variants"] == package.manifest["verification"]["variants"]


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_amx_and_both_widths_of_vnni_are_right_and_give_the_same_bits(weights, tmp_path):
    names = ["emulated-amx", "emulated-avx512vnni", "emulated-avxvnni"]
    cases = ["wide", "products", "experts"]
    with with_variants(*names):
        compiled = CompiledCases(cases, tmp_path / "x.pkg", target="cpu", weights=weights)
    assert [variant.name for variant in compiled.variants] == names
    for variant in compiled.variants:
        for case in cases[1:]:
            compiled.check(case, variant)
    for rows in (1, 8, 9, 16, 17, 33, 205):
        x = make_case("wide", weights).draw(rows)["x"]
        first, *others = (results(compiled, variant, x) for variant in compiled.variants)
        assert all(a.equal(b) for other in others for a, b in zip(first, other, strict=True))


@on_x86
@pytest.mark.slow
def test_a_variant_that_was_never_run_and_is_wrong_gives_way_to_the_next(
    checkpoint, tmp_path, caplog
):
    with with_variants("faulty-avx2", "avx2", "portable"):
        path = build(checkpoint("qwen3"), output=tmp_path / "x.pkg", verify=False)
    reason = "the faulty-avx2 variant does not give the results of avx2"
    with caplog.at_level(logging.WARNING), LLM(path) as llm:
        assert llm.device == "avx2" and reason in caplog.text
    with pytest.raises(PackageError, match=reason):
        LLM(path, device="faulty-avx2")
    folder = unpack(path, tmp_path / "unpacked")
    with Model(folder) as model:
        assert model.info.variant == b"avx2"
    with pytest.raises(LibraryError, match=reason):
        Model(folder, variant=b"faulty-avx2")
