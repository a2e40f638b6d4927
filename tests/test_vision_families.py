"""Gemma 3, Gemma 4 and Mistral 3 against transformers and their own processors."""

import json
import shutil
from contextlib import closing, nullcontext

import numpy as np
import pytest

from aotpack.builder import build
from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.runtime import LLM, EngineError, RequestError, SamplingParams
from aotpack.runtime.inputs.images.families import FAMILIES
from aotpack.runtime.inputs.images.family import PixelRange
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import open_executor
from support.family_checkpoints import FAMILY_MODELS, processed, write_family_model
from support.no_libtpu import without_libtpu
from support.pictures import noise, user
from support.reference import VISION_PARAMS as PARAMS
from support.reference import greedy, logits

slow = pytest.mark.slow
TWO_WAY = ["gemma3_vision", "gemma4_vision"]
CAUSAL = ["gemma4_audio", "mistral3"]
SIZES = [(1, 1), (7, 5), (48, 48), (89, 88), (170, 100), (100, 333), (900, 11), (5, 400)]


def assert_equals_transformers(result, source, messages, **options):
    ids, inputs = processed(source, messages, **options)
    tokens, logprobs = greedy(source, ids, PARAMS.max_tokens, **inputs)
    assert (result.prompt_token_ids, result.token_ids) == (ids, tokens)
    np.testing.assert_allclose(result.logprobs, logprobs, atol=2e-4)


def cold(path, conversations, params=PARAMS):
    with LLM(path, enable_prefix_caching=False, max_num_seqs=1, threads=1) as llm:
        return [llm.chat(messages, params)[0].outputs for messages in conversations]


def edited(source, folder, file, change):
    shutil.copytree(source, folder)
    settings = json.loads((folder / file).read_text())
    change(settings)
    (folder / file).write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("name", FAMILY_MODELS)
def test_f32_equals_transformers_with_no_image_one_two_and_a_follow_up(name, checkpoint, package):
    first = user(noise(170, 100), "What is it?")
    conversations = [
        user("No image."),
        first,
        user("Two:", noise(50, 200), noise(9, 7), "of other sizes."),
        [*first, {"role": "assistant", "content": "Noise."}, *user("Are you sure?")],
    ]
    with LLM(package(name)) as llm:
        results = [llm.chat(messages, PARAMS)[0] for messages in conversations]
        assert llm.stats().encoded_images == 3
    assert results[3].num_cached_tokens >= len(results[1].prompt_token_ids) - 32
    for result, messages in zip(results, conversations, strict=True):
        assert_equals_transformers(result, checkpoint(name), messages)


def _whole_image(name, inputs, across):
    """The processor's pixels as [height, width, channel], or Gemma 4's patches in reading order."""
    pixels = inputs["pixel_values"][0]
    if name.startswith("gemma4"):
        return pixels[(inputs["image_position_ids"][0] >= 0).all(dim=1)].numpy()
    cells = pixels.unflatten(1, (-1, 4)).unflatten(3, (across, 4)).permute(1, 3, 0, 2, 4)
    return cells.flatten(0, 1).flatten(1).numpy()


@pytest.mark.parametrize("name", ["gemma3_vision", "gemma4_vision", "mistral3"])
def test_pixels_and_the_text_for_an_image_equal_the_processors(name, checkpoint):
    source = Checkpoint(checkpoint(name))
    adapter, tokenizer = source.vision, source.tokenizer
    family = FAMILIES[adapter.family](adapter.settings() | adapter.marks(tokenizer))
    token = tokenizer.convert_ids_to_tokens(source.config.image_token_id)
    for size in [*SIZES, *([(3000, 2), (1, 900)] if name.startswith("gemma") else [])]:
        image = noise(*size)
        ids, theirs = processed(checkpoint(name), user(image))
        layout = family.layout(size, adapter.pixel_range())
        (piece,), text = family.preprocess(image, layout, token)
        assert layout.tokens == piece.grid[0] * piece.grid[1]
        assert text.strip() in tokenizer.decode(ids), size
        assert text.count(token) == ids.count(source.config.image_token_id)

        ours, across = family.tower_inputs(piece), layout.size[0] // 4
        places = ours.get("position_ids")
        if places is None:
            places = ours["positions"] @ ([[1], [across]] if "rows" in ours else [[across], [1]])
        in_order = ours["patches"][places[:, 0].argsort()]
        np.testing.assert_array_equal(in_order, _whole_image(name, theirs, across), str(size))


@pytest.mark.parametrize(
    ("name", "limits", "options"),
    [
        ("gemma4_vision", {"max_pixels": 1}, {"max_soft_tokens": 70}),
        ("gemma4_vision", {"max_pixels": 559 * 12**2}, {"max_soft_tokens": 280}),
        ("mistral3", {"max_pixels": 40 * 24}, {"size": {"longest_edge": 40}}),
    ],
)
def test_max_pixels_picks_one_of_the_processors_sizes(name, limits, options, checkpoint, package):
    messages = user(noise(170, 100), "What is it?")
    with LLM(package(name)) as llm:
        (result,) = llm.chat(messages, PARAMS, mm_processor_kwargs=limits)
    assert_equals_transformers(result, checkpoint(name), messages, **options)


def test_pixtral_enlarges_up_to_its_longest_edge_and_keeps_a_thin_image(checkpoint):
    family = FAMILIES["pixtral"](Checkpoint(checkpoint("mistral3")).vision.settings())
    assert family.layout((20, 10), PixelRange(3200, None)).size == (80, 40)
    assert family.layout((20, 10), PixelRange(10**6, None)).size == (88, 48)
    assert family.layout((3000, 2), PixelRange(None, None)).size == (88, 8)


@pytest.mark.parametrize("name", FAMILY_MODELS)
def test_no_bit_depends_on_the_budget_or_the_batch(name, checkpoint, package):
    """The first image lies across the 512th key, where attention splits its work."""
    conversations = [
        user("1" * 485, noise(60, 50), "and", noise(30, 90, 1)),
        user(noise(112, 56), "After."),
        user("No image."),
    ]
    expected = cold(package(name), conversations)
    for budget in (1, 23, 150):
        with LLM(package(name), max_num_batched_tokens=budget, threads=3) as llm:
            results = llm.chat(conversations, PARAMS)
        assert [result.outputs for result in results] == expected, budget
    assert_equals_transformers(results[0], checkpoint(name), conversations[0])


@pytest.mark.parametrize("name", [*TWO_WAY, "mistral3"])
def test_a_hit_may_end_inside_an_image_and_is_for_that_image_alone(name, package):
    path, picture = package(name), noise(80, 80)
    touched = picture.copy()
    touched.paste("red", (60, 60, 80, 80))  # which only the last tokens show
    token = Package.open(path).manifest["model"]["vision"]["token_id"]
    with LLM(path, max_num_batched_tokens=5) as llm:
        ids = llm.chat(user("1", picture), PARAMS)[0].prompt_token_ids
        last = max(place for place, each in enumerate(ids) if each == token)
        text = "1" * (1 + (5 - last) % 16)  # so that a block ends 6 tokens before the image does
        asked = [(picture, "What?"), (picture, "Why?"), (touched, "Why?")]
        conversations = [user(text, *each) for each in asked]
        results = [llm.chat(messages, PARAMS, cache_salt="a")[0] for messages in conversations]
    hit, other = (result.num_cached_tokens for result in results[1:])
    assert results[1].prompt_token_ids[hit - 1 : hit + 1] == [token] * 2
    assert token not in results[2].prompt_token_ids[:other]
    assert [result.outputs for result in results] == cold(path, conversations)


def test_images_that_attend_both_ways_survive_preemption_and_drafts(package):
    path = package("gemma3_vision")
    params = SamplingParams(temperature=0, max_tokens=90, ignore_eos=True, logprobs=0)
    conversations = [user("x" * seed, noise(96, 64, seed)) for seed in range(8)]
    block_bytes = Package.open(path).manifest["target_settings"]["block_bytes"]
    options = {"kv_cache_memory": 21 * block_bytes, "max_num_batched_tokens": 20}
    with LLM(
        path, speculative_config={"method": "ngram", "prompt_lookup_min": 1}, **options
    ) as llm:
        results = llm.chat(conversations, params)
        assert llm.stats().preemptions and sum(llm.stats().accepted_tokens_per_pos)
    assert [result.outputs for result in results] == cold(path, conversations, params)


def test_only_images_that_attend_both_ways_need_the_new_input_and_format(package):
    for name, tokens in [("gemma3_vision", 36), ("gemma4_vision", 1120), ("mistral3", None)]:
        manifest = Package.open(package(name)).manifest
        inputs = [spec["name"] for spec in manifest["programs"]["decoder"]["inputs"]]
        assert manifest["model"]["vision"].get("two_way_tokens") == tokens
        assert ("lookahead" in inputs) == bool(tokens) == (manifest["format_version"] == 2)


@pytest.mark.parametrize(
    ("lookahead", "message"),
    [
        ([2, 1, 1, 0], "out of range"),
        ([0, 0, 0, 1], "out of range"),
        ([0, -1, 0, 0], "out of range"),
        ([2**31 - 1, 0, 0, 0], "out of range"),
        ([2, 0, 0, 0], "before an earlier row's"),
    ],
)
def test_native_code_checks_how_far_ahead_each_row_sees(lookahead, message, package):
    opened = Package.open(package("gemma3_vision"))
    step = {
        "token_ids": [[1]] * 4,
        "positions": [[0], [1], [2], [0]],
        "output_rows": [[2]],
        "query_starts": [[0], [3], [4]],
        "context_lengths": [[3], [1]],
        "image_features": np.zeros((1, 72)),
        "image_rows": [[0]] * 4,
    }
    for number, group in enumerate(opened.manifest["model"]["cache_groups"]):
        step[group["input"]] = [[2 * number], [2 * number + 1]]
    with closing(open_executor(opened, EngineOptions().for_executor())) as executor:
        executor.allocate_cache(8)
        executor.run("decoder", step | {"lookahead": [[2], [1], [0], [0]]})
        with pytest.raises(EngineError, match=message):
            executor.run("decoder", step | {"lookahead": np.array(lookahead)[:, None]})


def test_gemma_4_reads_the_tokens_of_all_media_as_padding(checkpoint, package):
    config = Checkpoint(checkpoint("gemma4_audio")).config
    ids = [2, 300, config.image_token_id, config.audio_token_id, 301, config.video_token_id, 302]
    with LLM(package("gemma4_audio")) as llm:
        ours = llm.logits(ids)
    np.testing.assert_allclose(ours, logits(checkpoint("gemma4_audio"), ids), atol=2e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_a_text_beside_an_image_may_not_hold_gemma_3s_image_token(order, package):
    messages = user(*["<image_soft_token>", noise(9, 9)][::order])
    with LLM(package("gemma3_vision")) as llm, pytest.raises(RequestError, match="image token"):
        llm.chat(messages, PARAMS)
    with LLM(package("gemma3_vision"), split_special_tokens=True) as llm:
        ids = llm.chat(messages, PARAMS)[0].prompt_token_ids
    assert (
        ids.count(Package.open(package("gemma3_vision")).manifest["model"]["vision"]["token_id"])
        == 36
    )


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("gemma3_vision", "preprocessor_config", {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("gemma3_vision", "preprocessor_config", {"size": {"height": 48, "width": 64}}, "48x48"),
        ("gemma3_vision", "processor_config", {"image_seq_length": 9}, "image_seq_length is 9"),
        ("gemma3_vision", "config", {"mm_tokens_per_image": 25}, "mm_tokens_per_image"),
        ("gemma3_vision", "config", {"image_token_index": 475}, "image_token_id"),
        ("gemma4_vision", "processor_config", {"image_processor": {"patch_size": 8}}, "patch_size"),
        ("gemma4_vision", "processor_config", {"image_processor": {"max_soft_tokens": 9}}, "soft"),
        ("mistral3", "config", {"vision_feature_layer": -2}, "vision_feature_layer"),
        ("mistral3", "config", {"vision_config": {"model_type": "siglip_vision_model"}}, "unknown"),
        ("mistral3", "preprocessor_config", {"do_center_crop": True}, "do_center_crop"),
        ("mistral3", "preprocessor_config", {"size": {"height": 8, "width": 8}}, "longest_edge"),
        ("mistral3", "processor_config", {"spatial_merge_size": 1}, "spatial_merge_size is 1"),
    ],
    ids=str,
)
def test_a_setting_that_is_not_followed_is_named(name, file, change, message, checkpoint, tmp_path):
    folder = edited(checkpoint(name), tmp_path / name, f"{file}.json", lambda x: x.update(change))
    with pytest.raises(BuildError, match=message):
        Checkpoint(folder)


@slow
@pytest.mark.parametrize("target", ["cuda", "xpu", "tpu"])
def test_an_accelerator_refuses_images_that_attend_both_ways(target, checkpoint, tmp_path):
    refusal = pytest.raises(UnsupportedModelError, match=f"{target} target.*attend both ways")
    with refusal, without_libtpu() if target == "tpu" else nullcontext():
        build(checkpoint("gemma3_vision"), target=target, output=tmp_path / "a.pkg")


@slow
@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("name", FAMILY_MODELS)
def test_rounded_weights_verify_with_an_image_and_stay_batch_invariant(name, weights, package):
    path = package(name, weights)
    assert Package.open(path).manifest["verification"]["image"]["tokens"] > 100
    conversations = [user("1" * 485, noise(60, 50), "Why?"), user(noise(112, 56), "After.")]
    with LLM(path, max_num_batched_tokens=23) as llm:
        results = llm.chat(conversations, PARAMS)
    assert [result.outputs for result in results] == cold(path, conversations)


@slow
@pytest.mark.parametrize(("target", "weights"), [("xpu", "f16"), ("cuda", "f16"), ("tpu", "f32")])
@pytest.mark.parametrize("name", CAUSAL)
def test_the_causal_ones_verify_on_each_accelerators_check_route(
    name, target, weights, checkpoint, tmp_path
):
    options = {"token_buckets": "512", "encoder_buckets": "256"} if target == "tpu" else {}
    with without_libtpu() if target == "tpu" else nullcontext():
        path = build(
            checkpoint(name),
            target=target,
            weights=weights,
            target_options=options,
            output=tmp_path / "a.pkg",
        )
    assert Package.open(path).manifest["verification"]["image"]["kl_divergence"] < 1e-3


_EXPERTS = {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24}
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "llama_4_scaling_beta": 0.1}
_MINISTRAL = {"rope_parameters": _YARN | {"original_max_position_embeddings": 128}}


@slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma4_vision", {"enable_moe_block": True, **_EXPERTS}),
        ("gemma4_audio", {"use_bidirectional_attention": "vision"}),
        ("mistral3", {"model_type": "ministral3", **_MINISTRAL}),
    ],
    ids=["experts", "shared keys that are seen both ways", "ministral"],
)
def test_other_decoders_of_these_families(name, changes, tmp_path):
    source = write_family_model(name, tmp_path / "model", **changes)
    messages = user("Two:", noise(50, 200), noise(90, 70), "of other sizes.")
    with LLM(build(source, weights="f32", output=tmp_path / "a.pkg")) as llm:
        assert_equals_transformers(llm.chat(messages, PARAMS)[0], source, messages)
