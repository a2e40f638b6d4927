"""What vision and pooling models are calibrated on, and what they gain by it."""

import shutil
from functools import partial

import pytest
import torch

from aotpack.builder import build, pipeline
from aotpack.builder.capture.programs import capture_programs
from aotpack.builder.errors import VerificationError
from aotpack.builder.progress import Progress
from aotpack.builder.quantization import quantize
from aotpack.builder.quantization.calibration import drawing, interpreter, prose, sampling
from aotpack.builder.quantization.calibration.fisher import next_token_loss
from aotpack.builder.quantization.calibration.interpreter import Interpreter
from aotpack.builder.quantization.calibration.linalg import FAST
from aotpack.builder.quantization.calibration.offload import Offloader
from aotpack.builder.quantization.calibration.pictures import Pictures
from aotpack.builder.quantization.calibration.texts import Texts
from aotpack.builder.quantization.forms import ops_marked
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_settings import read_text_settings
from aotpack.builder.verify.again import verify_against
from aotpack.builder.verify.reference import load_reference
from aotpack.runtime.package import Package
from aotpack.runtime.replay import relative_error
from support.checkpoints import edit_tensors
from support.family_checkpoints import FAMILY_MODELS

slow = pytest.mark.slow


def test_pictures_repeat_and_differ():
    first, again = ([drawing.draw(n, ["a", "b"]).tobytes() for n in range(4)] for _ in range(2))
    assert first == again and len(set(first)) == 4


def test_only_the_tokens_after_an_image_are_predicted():
    rows = torch.tensor([[0, 1, 2, 0, 0], [0, 0, 0, 0, 0]])[..., None]
    logits = torch.zeros(10, 3, requires_grad=True)
    next_token_loss(logits, Texts(torch.ones(2, 5).long(), {"image_rows": rows})).backward()
    assert logits.grad.any(dim=1).view(2, 5).tolist() == [[0, 0, 1, 1, 0], [1, 1, 1, 1, 0]]


@slow
@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "qwen3_vl", *FAMILY_MODELS])
@torch.no_grad()
def test_a_passage_with_a_picture_runs_as_in_transformers(name, checkpoint):
    source = Checkpoint(checkpoint(name))
    graphs, store = capture_programs(source), Offloader(spill=False)
    pictures = Pictures(graphs, source, read_text_settings(source), 4)
    plain = sampling.unwritten([[5]] * 4, pictures.longest_prompt + 6)
    texts = pictures.placed_in(plain, store, Progress())
    assert texts.added["image_rows"].any(dim=1)[:, 0].tolist() == [False, False, True, False]
    texts.ids[texts.ids < 0] = 7

    model, ids = Interpreter(graphs["decoder"], store), texts.ids[2:3]
    image = source.vision.reference_inputs(drawing.draw(0, []), ids)
    expected = load_reference(source).logits({"input_ids": ids, **image})
    logits = model.run(model.inputs(texts.joined_in_pairs()[1:]))[: ids.shape[1]]
    assert relative_error(logits.float().numpy(), expected.numpy()) < (
        0.05 if torch.bfloat16 == FAST else 1e-4
    )


@slow
@torch.no_grad()
def test_the_text_after_a_picture_is_drawn_with_its_tokens_seeing_both_ways(
    checkpoint, monkeypatch
):
    monkeypatch.setattr(interpreter, "FAST_FORMAT", "f32")
    monkeypatch.setattr(interpreter, "FAST", torch.float32)
    source = Checkpoint(checkpoint("gemma3_vision"))
    graphs, store = capture_programs(source), Offloader(spill=False)
    pictures = Pictures(graphs, source, read_text_settings(source), 4)
    texts = pictures.placed_in(
        sampling.unwritten([[5]] * 4, pictures.longest_prompt + 3), store, Progress()
    )
    model, steps = Interpreter(graphs["decoder"], store), []
    run = model.run
    monkeypatch.setattr(model, "run", lambda *given: steps.append(run(*given)) or steps[-1])
    sampling.generate(model, texts, Progress())
    at_once = run(model.inputs(texts)).view(*texts.ids.shape, -1)
    torch.testing.assert_close(steps[-1], at_once[:, -2], atol=1e-4, rtol=0)


def test_a_reranker_gets_texts_of_several_lengths_framed_as_its_tokenizer_does(checkpoint):
    source = Checkpoint(checkpoint("bert_reranker"))
    batches = prose.batches(source, read_text_settings(source), 1, 1024, longest=100)
    assert [batch.ids.shape[1] for batch in batches] == [6, 64, 100, 16]
    assert [bool(batch.added["token_types"].any()) for batch in batches] == [0, 1, 1, 0]
    ids, types = batches[1].ids, batches[1].added["token_types"][0, :, 0]
    assert (ids[:, 0] == source.tokenizer.cls_token_id).all()
    assert (ids[:, [int(types.argmax()) - 1, -1]] == source.tokenizer.sep_token_id).all()


@slow
@pytest.mark.parametrize(
    "name", ["bert_embedder", "bert_reranker", "qwen3_embedder", "llama_classifier"]
)
def test_a_calibrated_pooling_package_verifies_again(name, checkpoint, package, monkeypatch):
    built = Package.open(package(name, "int4"))
    assert ops_marked("calibrated", built) == {"linear"}
    monkeypatch.delattr(quantize, "calibrate")
    recorded = built.manifest["verification"]
    loss = "cosine" if "embedder" in name else "kl_divergence"
    record = verify_against(built, str(checkpoint(name)), Progress())
    assert record[loss] == pytest.approx(recorded[loss], rel=0.01)


@slow
def test_another_checkpoint_fails_an_embedders_cosine(checkpoint, package, tmp_path):
    folder = shutil.copytree(checkpoint("bert_embedder"), tmp_path / "other")
    name = "encoder.layer.0.output.dense.weight"
    edit_tensors(folder, lambda tensors: tensors[name].mul_(-5))
    with pytest.raises(VerificationError, match="cosine distance"):
        verify_against(Package.open(package("bert_embedder", "int4")), str(folder), Progress())


@slow
def test_an_older_pooling_package_is_rounded_again(checkpoint, tmp_path, monkeypatch):
    folder, searching = (
        checkpoint("bert_embedder"),
        partial(quantize.quantize_graphs, calibrating=False),
    )
    monkeypatch.setattr(pipeline, "quantize_graphs", searching)
    path = build(folder, weights="int4", output=tmp_path / "old.pkg", verify=False)
    assert verify_against(Package.open(path), str(folder), Progress())["verified"]


@slow
def test_a_real_embedder_stays_close(package):
    built = Package.open(package("sentence-transformers/all-MiniLM-L6-v2", "int4"))
    assert built.manifest["verification"]["cosine"] > 0.98
