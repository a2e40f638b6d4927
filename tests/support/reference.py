"""Unmodified transformers, in float32."""

import functools
import json

import numpy as np
import torch
import transformers

from aotpack.builder.conformance.model_checks import NEW_TOKENS, five_ways, prompts_for
from aotpack.builder.source.files import CheckpointFiles
from aotpack.runtime import LLM, SamplingParams

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VISION_PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)


@functools.lru_cache(maxsize=2)
def load(source):
    config = transformers.AutoConfig.from_pretrained(source)
    model_class = getattr(transformers, config.architectures[0])
    return model_class.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")


def logits(source, token_ids):
    with torch.no_grad():
        return load(source)(torch.tensor([token_ids])).logits[0].numpy()


def greedy(source, token_ids, count, **inputs):
    """The next `count` tokens, whatever they are, and the log-probability of each."""
    model = load(source)
    model.generation_config = transformers.GenerationConfig()
    output = model.generate(
        torch.tensor([token_ids]),
        max_new_tokens=count,
        output_logits=True,
        return_dict_in_generate=True,
        **inputs,
    )
    tokens = output.sequences[0, len(token_ids) :].tolist()
    rows = torch.cat(output.logits).log_softmax(dim=-1)
    return tokens, rows[range(count), tokens].tolist()


def processed(source, messages, **options):
    """What the model's own processor makes of messages whose images are Pillow's."""
    folder = CheckpointFiles(source).folder
    family = transformers.AutoConfig.from_pretrained(folder).model_type
    parts = {
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
        "chat_template": json.loads((folder / "chat_template.json").read_text())["chat_template"],
    }
    if family in ("idefics3", "smolvlm"):
        pixels = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        config = transformers.AutoConfig.from_pretrained(folder)
        tower = config.vision_config
        tokens = (tower.image_size // tower.patch_size // config.scale_factor) ** 2
        processor = transformers.Idefics3Processor(pixels, image_seq_len=tokens, **parts)
    else:
        base = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[family]]
        # The video processor needs torchvision, so it is left out.
        lenient = type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
        pixels = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        processor = lenient(image_processor=pixels, video_processor=None, **parts)
    contents = [m["content"] for m in messages if not isinstance(m["content"], str)]
    images = [part["image"] for content in contents for part in content if "image" in part]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = dict(processor(text=[text], images=images or None, return_tensors="pt", **options))
    return inputs.pop("input_ids")[0].tolist(), inputs


def assert_every_way_equals_transformers(path, source):
    """Returns the names of the ways."""
    prompts = prompts_for(path)
    expected = [greedy(source, prompt, NEW_TOKENS) for prompt in prompts]
    results = five_ways(path, prompts)
    for way, outputs in results.items():
        for output, (tokens, logprobs) in zip(outputs, expected, strict=True):
            assert output.token_ids == tokens, way
            np.testing.assert_allclose(output.logprobs, logprobs, atol=2e-4, err_msg=way)
    return list(results)


def assert_chat_equals_transformers(result, source, messages, **options):
    ids, inputs = processed(source, messages, **options)
    tokens, logprobs = greedy(source, ids, VISION_PARAMS.max_tokens, **inputs)
    assert (result.prompt_token_ids, result.token_ids) == (ids, tokens)
    np.testing.assert_allclose(result.logprobs, logprobs, atol=2e-4)


def assert_package_equals(path, model):
    """A float32 package's logits, against those of a model in memory."""
    ids = list(range(3, 43))
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([ids])).logits[0]
    with LLM(path) as llm:
        logits = llm.logits(ids)
    np.testing.assert_allclose(logits, expected, atol=2e-4)
