"""A type's tiny checkpoint, and what transformers computes from it."""

import math
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
from transformers import AutoModelForCausalLM

from support.census.configs import small_config

ERROR_LIMIT = 1e-3
_TOKENS, _START_TOKENS = 40, 9
_MOST_PARAMETERS = 2e7


class Expected(NamedTuple):
    prompt: list[int]
    logits: np.ndarray


def write_checkpoint(kind, folder, width=64, seed=0):
    config = small_config(kind, width)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("the config did not shrink")
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if parameter.ndim < 2:  # the default leaves norms at 1 and biases at 0, hiding mistakes
            parameter.data += 0.2 * torch.randn(parameter.shape)
        elif "A_log" not in name:
            parameter.data = torch.randn(parameter.shape) / math.sqrt(parameter.shape[-1])
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    """One token for each byte."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<|end|>")
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def run_transformers(folder):
    """On a prompt from torch's global generator, which `write_checkpoint` has seeded."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    prompt = torch.randint(3, 256, (1, _TOKENS))
    whole, start = (
        model(ids, use_cache=False).logits[0].float().numpy()
        for ids in (prompt, prompt[:, :_START_TOKENS])
    )
    if not error_of(start, whole[:_START_TOKENS]) < ERROR_LIMIT:
        raise ValueError("transformers' logits depend on later tokens")
    return Expected(prompt[0].tolist(), whole)


def error_of(logits, expected):
    return float(np.sqrt(np.mean((logits - expected) ** 2)) / expected.std())
