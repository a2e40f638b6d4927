"""Unmodified transformers, in float32."""

import functools

import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
