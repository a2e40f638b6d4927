"""int4: its rounding, its calibration, and the verification of a calibrated package."""

import functools
import math
import tempfile

import pytest
import torch

from aotpack.builder.capture.programs import capture_programs
from aotpack.builder.conformance.model_checks import check_model
from aotpack.builder.errors import BuildError, VerificationError
from aotpack.builder.graph import weight_of
from aotpack.builder.progress import Progress
from aotpack.builder.quantization import quantize
from aotpack.builder.quantization.calibration import calibrate, sampling
from aotpack.builder.quantization.calibration.gptq import Hessian, gptq_round
from aotpack.builder.quantization.calibration.interpreter import Interpreter
from aotpack.builder.quantization.calibration.linalg import FAST, add_gram, solve_lower
from aotpack.builder.quantization.calibration.offload import Offloader
from aotpack.builder.quantization.calibration.sequential import round_linear
from aotpack.builder.quantization.calibration.smoothing import smoothing_factors
from aotpack.builder.quantization.calibration.texts import Texts
from aotpack.builder.quantization.formats import INT4_SCALE_RANGE, encode, in_groups
from aotpack.builder.quantization.forms import Forms
from aotpack.builder.quantization.rotation import unrotate
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_settings import read_text_settings
from aotpack.builder.verify.again import quantized_graphs, verify_against
from aotpack.builder.verify.check import rounding_of
from aotpack.builder.verify.loss import kl_divergence
from aotpack.builder.verify.reference import load_reference
from aotpack.builder.weights import Matrix, Weight
from aotpack.runtime.package import Package
from aotpack.runtime.replay import relative_error
from support.checkpoints import write_text_model
from support.reference import SMOLLM

ROTATED = Forms(rotated_for={"linear", "embedding", "routed_experts"})
IDS = torch.randint(400, (2, 24), generator=torch.Generator().manual_seed(1))


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def matrices(graph):
    return {m for m in map(weight_of, graph.weights()) if isinstance(m, Matrix)}


def logits_of(source, graphs=None, ids=IDS[:1]):
    """From transformers, with the weights as `graphs` has rounded them."""
    reference = load_reference(source)
    if graphs:
        reference.round_weights(rounding_of(graphs))
    return torch.cat([reference.logits({"input_ids": row[None]}) for row in ids])


@pytest.fixture(scope="module")
def calibrated(checkpoint):
    @functools.cache
    def get(name, rotated=False):
        source = Checkpoint(checkpoint(name))
        return source, quantized_graphs(source, "int4", ROTATED if rotated else Forms())

    return get


def test_rounding_keeps_to_the_format_and_beats_the_full_range():
    matrix = normal(40, 150)
    matrix[1], matrix[2], matrix[3] = 0, matrix[2].abs(), 1e-12 * matrix[3]
    levels, scales, zero_points = encoded = encode(matrix, "int4")
    assert (levels.min(), levels.max(), zero_points[2].tolist()) == (0, 15, [0, 0, 0])
    assert scales.min() == INT4_SCALE_RANGE[0] and zero_points.max() <= 15
    assert not encoded.decode()[1].any()
    groups = in_groups(matrix[4:, :128])
    steps = (groups.amax(dim=-1) - groups.amin(dim=-1)) / 15
    error = (encoded.decode() - matrix)[4:, :128].square().mean()
    assert error < 0.95 * steps.square().mean() / 12


def test_banded_products_equal_whole_ones():
    x, total = normal(900, 600), torch.zeros(600, 600)
    add_gram(total, x)
    torch.testing.assert_close(total.tril(), (x.T @ x).tril(), rtol=0.01, atol=0.5)
    lower, right = torch.linalg.cholesky(x.T @ x), normal(600, 3)
    torch.testing.assert_close(lower @ solve_lower(lower, right.clone()), right, rtol=0, atol=0.02)


def test_compensation_and_balancing_each_cut_the_error_on_new_inputs():
    weight, mixing = normal(50, 150), normal(20, 150, seed=1)
    input_power = torch.where(torch.arange(150) % 30 == 0, 20.0, 1.0)
    input_power[7] = 0  # an input that never fires
    x = (normal(4000, 20, seed=2) @ mixing + 2 * normal(4000, 150, seed=3)) * input_power
    seen, unseen = x.split(2000)
    hessian, no_drift = Hessian(seen.T @ seen), torch.zeros(150, 50)

    def error(rounded):
        return (unseen @ (rounded - weight).T).square().mean()

    def compensated(factors):
        return gptq_round(weight, hessian, no_drift, factors).decode() / factors

    plain, ones = error(encode(weight, "int4").decode()), error(compensated(torch.ones(150)))
    assert (
        error(compensated(smoothing_factors(weight, hessian.importance())))
        < 0.6 * ones
        < 0.6 * 0.7 * plain
    )


def rounded_linear(weight, x, drift=None, output_grams=(), rotated=False, smooth=False):
    matrix = Matrix((Weight.of("weight", weight),), "int4", rotated=rotated)
    drift = torch.zeros_like(weight.T) if drift is None else drift
    encoded, factors = round_linear(matrix, weight, x.T @ x, drift, output_grams, smooth)
    return (unrotate(encoded.decode()) if rotated else encoded.decode()) / factors


@pytest.mark.parametrize("rotated", [False, True])
def test_drift_pulls_a_matrix_towards_the_wanted_outputs(rotated):
    x, weight, change = normal(2000, 70), normal(30, 70, seed=1), normal(30, 70, seed=2)
    weight[:, :9] *= 2  # so that the factors differ
    rounded = rounded_linear(weight, x, x.T @ x @ change.T, rotated=rotated, smooth=True)
    assert (rounded - weight - change).square().mean() < 0.1


def test_rotation_helps_with_heavy_tails_and_smoothing_with_large_columns():
    x, weight = normal(2000, 150), normal(50, 150, seed=1) ** 3

    def error(**settings):
        return (x @ (rounded_linear(weight, x, **settings) - weight).T).square().mean()

    assert error(rotated=True) < 0.6 * error()
    weight = normal(50, 150, seed=1)
    weight[:, ::30] *= 8
    x[:, ::30] /= 8
    assert error(rotated=True, smooth=True) < 0.6 * error(rotated=True)


def test_later_rows_steer_the_error_away_from_the_outputs_that_matter():
    x, weight = normal(500, 70), normal(131, 70, seed=1)
    runs = [normal(4, 66, seed=2), normal(4, 65, seed=3)]
    plain, steered = (
        torch.block_diag(*runs) @ (rounded_linear(weight, x, output_grams=grams) - weight) @ x.T
        for grams in ([], [run.T @ run for run in runs])
    )
    assert steered.square().sum() < 0.4 * plain.square().sum()


@pytest.mark.parametrize(
    "name",
    [
        "gemma2",
        "phi3",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("qwen2", "qwen3_5", "mamba2")),
    ],
)
def test_the_interpreter_equals_transformers_whole_and_by_token(name, checkpoint):
    source = Checkpoint(checkpoint(name))
    graph = quantized_graphs(source, "int8", Forms())["decoder"]
    model = Interpreter(graph, Offloader(False), name == "phi3")
    expected, cache = logits_of(source, ids=IDS), model.new_cache(*IDS.shape)
    steps = [model.run(model.inputs(Texts(IDS[:, [at]]), at), cache) for at in range(IDS.shape[1])]
    for logits in (model.run(model.inputs(Texts(IDS))), torch.stack(steps, dim=1).flatten(0, 1)):
        error = relative_error(logits.float().numpy(), expected.numpy())
        assert error < (0.05 if torch.bfloat16 == FAST else 1e-4)


def test_the_text_is_drawn_from_the_model_after_its_openings(checkpoint):
    source = Checkpoint(checkpoint("llama"))
    settings = read_text_settings(source)
    starts = sampling.prompts(settings, 16, 475, 64)
    assert starts[1][:-1] == [source.tokenizer.bos_token_id] and len(starts[0]) > 2
    model = Interpreter(capture_programs(source)["decoder"], Offloader(False))
    texts = sampling.unwritten(starts, 64)
    sampling.generate(model, texts, Progress())
    ids = texts.ids
    assert [row[: len(start)] for row, start in zip(ids.tolist(), starts, strict=True)] == starts
    logprobs = logits_of(source, ids=ids).view(16, 64, -1).log_softmax(dim=-1)[:, 20:-1]
    entropy = -(logprobs.exp() * logprobs).sum(dim=-1).mean()
    assert abs(entropy + logprobs.gather(2, ids[:, 21:, None]).mean()) < 0.2


@pytest.mark.parametrize("rotated", [False, True])
def test_calibration_beats_rounding(rotated, calibrated):
    source, graphs = calibrated("llama", rotated)
    assert {matrix.rotated for matrix in matrices(graphs["decoder"])} == {rotated}
    forms = ROTATED if rotated else Forms()
    ids = torch.randint(400, (8, 64), generator=torch.Generator().manual_seed(2))
    original, ours, plain = (
        logits_of(source, each, ids)
        for each in (None, graphs, quantized_graphs(source, "int4", forms, calibrating=False))
    )
    assert kl_divergence(original, ours) < 0.9 * kl_divergence(original, plain)


def assert_the_graph_equals_transformers_with_its_rounding(source, graphs):
    graph, rows = graphs["decoder"], torch.arange(IDS.shape[1])[:, None]
    (logits,) = graph.evaluate(
        {
            "token_ids": IDS[0, :, None],
            "positions": rows,
            "output_rows": rows,
            "query_starts": torch.tensor([[0], [len(rows)]]),
            "context_lengths": torch.tensor([[len(rows)]]),
            "block_table": torch.zeros(1, 1, dtype=torch.int64),
            "cache": torch.zeros(2, 2, 1, len(rows), 128),
            "state_slots": torch.zeros(1, 1, dtype=torch.int64),
            "state": graph.reference_state(1),
        }
    )
    factors = [m.calibrated.input_factors for m in matrices(graph) if m.calibrated]
    assert any((each != 1).any() for each in factors)
    assert relative_error(logits.numpy(), logits_of(source, graphs).numpy()) < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        *(
            pytest.param(n, marks=pytest.mark.slow)
            for n in ("gemma3", "starcoder2", "qwen3_next", "mamba2")
        ),
    ],
)
def test_balancing_leaves_the_function_as_it_was(name, calibrated):
    assert_the_graph_equals_transformers_with_its_rounding(*calibrated(name))


def test_rotation_after_smoothing_leaves_the_function_as_it_was(calibrated):
    assert_the_graph_equals_transformers_with_its_rounding(*calibrated("llama", True))


def test_sensitive_matrices_get_the_int8_share(tmp_path, monkeypatch):
    monkeypatch.setattr(calibrate, "INT8_SHARE", 0.25)
    source = Checkpoint(write_text_model("llama", tmp_path, mlp_bias=True))
    graphs = quantized_graphs(source, "int4", Forms())
    sizes = {
        m: math.prod(m.shape) for m in matrices(graphs["decoder"]) if m.name != "lm_head.weight"
    }
    wide = [matrix for matrix in sizes if matrix.format == "int8"]
    assert 0.18 < sum(map(sizes.get, wide)) / sum(sizes.values()) <= 0.25
    # In a model of noise, the first layer's errors pass through the most.
    assert all("layers.0" in matrix.name for matrix in wide)
    assert_the_graph_equals_transformers_with_its_rounding(source, graphs)


def test_spilling_to_files_gives_the_same_weights_again(calibrated, monkeypatch, tmp_path):
    source, graphs = calibrated("llama")
    monkeypatch.setattr(calibrate, "usable_memory", lambda: 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first, again = (
        {m.name: m for m in matrices(each["decoder"]) if m.calibrated}
        for each in (graphs, quantized_graphs(source, "int4", Forms()))
    )
    assert len(first) == 8 and all(
        first[name].values().equal(again[name].values()) for name in first
    )
    assert all(
        str(tmp_path) in m.encoded().values.untyped_storage().filename for m in again.values()
    )
    assert not list(tmp_path.glob("tmp*"))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(BuildError, match="TMPDIR"):
        Offloader(spill=True).keep(torch.ones(1))


def test_what_int4_cannot_hold_stays_int8(checkpoint, monkeypatch):
    source = Checkpoint(checkpoint("bert_embedder"))
    read = source.tensors.read
    huge = "encoder.layer.0.output.dense.weight"
    monkeypatch.setattr(source.tensors, "read", lambda n: read(n) * (1e4 if n == huge else 1))
    found = matrices(quantized_graphs(source, "int4", Forms(), calibrating=False)["encoder"])
    assert [matrix.name for matrix in found if matrix.format == "int8"] == [huge]
    assert sum(matrix.format == "int4" for matrix in found) > 4


def test_a_row_that_rotation_gathers_into_one_weight_overflows():
    row = unrotate(200 * torch.eye(1, 256))
    plain, rotated = (Matrix((Weight.of("row", row),), "int4", rotated=x) for x in (False, True))
    assert quantize._overflows(rotated) and not quantize._overflows(plain)


@pytest.mark.slow
def test_experts_are_int4_and_a_tower_and_the_last_layer_int8(calibrated):
    _, graphs = calibrated("qwen3_vl_moe")
    formats = {matrix.name: matrix.format for matrix in matrices(graphs["decoder"])}
    assert {kind for name, kind in formats.items() if "experts" in name} == {"int4"}
    assert weight_of(graphs["decoder"].calls("linear")[-1].kwargs["weight"]).format == "int8"
    assert "int4" not in {matrix.format for matrix in matrices(graphs["vision"])}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe"])
def test_an_int4_package_equals_transformers_in_every_way(name, checkpoint, package):
    check_model(package(name, "int4"), checkpoint(name))


def test_verifying_again_needs_no_calibration(checkpoint, package, monkeypatch, tmp_path):
    built, folder = Package.open(package("qwen3", "int4")), str(checkpoint("qwen3"))
    recorded = built.manifest["verification"]
    monkeypatch.delattr(quantize, "calibrate")
    record = verify_against(built, folder, Progress())
    assert record["kl_divergence"] == pytest.approx(recorded["kl_divergence"], rel=0.01)
    assert [v["status"] for v in record["variants"]] == [v["status"] for v in recorded["variants"]]

    other = write_text_model("qwen3", tmp_path / "other", num_hidden_layers=1)
    with pytest.raises(VerificationError, match="Was the package built from it"):
        verify_against(built, str(other), Progress())
    recorded["sample"]["logits"].reverse()
    with pytest.raises(VerificationError, match="from those that the build recorded"):
        verify_against(built, folder, Progress())
    del recorded["sample"]
    with pytest.raises(VerificationError, match="--no-verify"):
        verify_against(built, folder, Progress())


@pytest.mark.slow
def test_a_real_model_is_small_and_close(package):
    built = Package.open(package(SMOLLM, "int4"))
    assert built.size < 91.7e6  # llama.cpp's Q4_0
    assert built.manifest["verification"]["kl_divergence"] < 0.1


def test_one_very_loud_token_in_bfloat16_still_gives_a_factor():
    x = normal(32, 2048)
    x[0] *= 300  # as a text's first token can be
    x = x.bfloat16().float()
    gram = (x.T @ x).bfloat16().float()
    assert torch.linalg.cholesky_ex(gram + gram.diagonal().diag() * 0.3).info
    weight = normal(8, 2048, seed=1)
    encoded = gptq_round(weight, Hessian(gram), torch.zeros(2048, 8), torch.ones(2048))
    calibrated, nearest = (x @ (e.decode() - weight).T for e in (encoded, encode(weight, "int4")))
    assert calibrated.norm() < nearest.norm()
    with pytest.raises(BuildError, match="not finite"):
        Hessian(torch.full((64, 64), math.nan))


@pytest.mark.parametrize("inputs", [20, 70, 256])
def test_centered_int4_needs_no_zero_points_and_loses_no_more(inputs):
    matrix = normal(200, inputs)
    plain, centered = encode(matrix, "int4"), encode(matrix, "int4", centered=True)
    assert set(centered.zero_points.unique().tolist()) == {7, 8}
    assert centered.scales.shape[1] == math.ceil(inputs / 32)
    assert torch.equal(centered.rows(slice(3, 9)).decode(), centered.decode()[3:9])
    if inputs > 64:
        assert (centered.decode() - matrix).norm() < (plain.decode() - matrix).norm()


def test_only_linear_layers_are_centered_and_only_for_a_target_that_asks(package):
    def centered_ops(path):
        nodes = Package.open(path).json("graphs/decoder.json")["nodes"]
        weights = [(n["op"], x) for n in nodes for x in n["arguments"].values() if type(x) is dict]
        return {(op, "centered" in x) for op, x in weights if x.get("format") == "int4"}

    path = package("llama", "int4", "cuda")
    assert centered_ops(path) == {("linear", True), ("embedding", False)}
    assert centered_ops(package("llama", "int4")) == {("linear", False), ("embedding", False)}
