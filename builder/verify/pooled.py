"""The texts whose embeddings or scores a pooling package is verified on."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder import ops
from aotpack.builder.errors import VerificationError
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.task import Pooling
from aotpack.builder.verify.reference import Reference
from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.inputs.pooling_prompts import Pair, pooling_prompts
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.replay import over_tokens, relative_error

_WORD_COUNTS = (1, 4, 9, 17, 40, 300)
_QUESTION = "What is this Passage about?"

# From the pooled rows, and the place of each in its text, counted from 1.
_METHODS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda rows, _: rows[0],
    "last": lambda rows, _: rows[-1],
    "mean": lambda rows, _: rows.mean(dim=0),
    "mean_sqrt_length": lambda rows, _: rows.sum(dim=0) / len(rows) ** 0.5,
    "weighted_mean": lambda rows, places: places @ rows / places.sum(),
    "max": lambda rows, _: rows.amax(dim=0),
}


@dataclass(frozen=True)
class PooledCase:
    """Its result has a row for each prompt, before the activation, which could hide a fault."""

    prompts: list[Prompt]
    pooling: Pooling

    def expected(self, reference: Reference) -> Tensor:
        return torch.stack([self._pooled(reference, prompt) for prompt in self.prompts])

    def error(self, result: Tensor, expected: Tensor, with_experts: bool) -> float:
        if self.pooling.task == "embed":
            return relative_error(result.numpy(), expected.numpy(), with_experts)
        # One text's scores are too few to have a spread.
        squares = (result - expected).square().mean(dim=1) / expected.square().mean()
        return over_tokens(squares.numpy(), with_experts)

    def _pooled(self, reference: Reference, prompt: Prompt) -> Tensor:
        inputs = {"input_ids": torch.tensor([prompt.token_ids])}
        if prompt.token_types:
            inputs["token_type_ids"] = torch.tensor([prompt.token_types])
        if self.pooling.task == "classify":
            return reference.logits(inputs)
        rows = reference.hidden_rows(inputs)[prompt.pooled_from :]
        places = torch.arange(1.0, len(rows) + 1) + prompt.pooled_from
        vector = _METHODS[self.pooling.method](rows, places)
        for weight, bias, activation in self.pooling.dense_layers:
            vector = functional.linear(vector, weight.values(), bias.values() if bias else None)
            vector = ops.ACTIVATIONS[activation](vector) if activation else vector
        return vector[: self.pooling.truncate_dim]


def pooled_case(
    checkpoint: Checkpoint, processor: InputProcessor, prose: str, max_length: int
) -> PooledCase:
    """Texts of mixed length, and for a classifier pairs too, each after any default prompt."""
    pooling, words = checkpoint.pooling, prose.split()
    assert pooling

    def tokenized(*texts: str) -> Any:
        cased = [_lowered(t, checkpoint.tokenizer) if pooling.lower_case else t for t in texts]
        return checkpoint.tokenizer(*cased, truncation=True, max_length=max_length)

    pooled_from = 0
    if pooling.default_prompt and not pooling.include_prompt:
        ids = tokenized(pooling.default_prompt)["input_ids"]
        pooled_from = len(ids) - (bool(ids) and ids[-1] in checkpoint.tokenizer.all_special_ids)
    prompts = []
    for index, count in enumerate(_WORD_COUNTS):
        is_pair = pooling.task == "classify" and index % 2
        passage = " ".join(words[7 * index :][:count])
        given = Pair(_QUESTION, passage) if is_pair else passage
        first, *rest = given if isinstance(given, Pair) else [given]
        theirs = tokenized(pooling.default_prompt + first, *rest)
        if len(theirs["input_ids"]) <= pooled_from:  # the word has merged with the prompt's end
            continue
        (ours,) = pooling_prompts(processor, [given], max_length, truncate_to=max_length)
        types = theirs.get("token_type_ids") if is_pair else None
        if ours.token_ids != theirs["input_ids"] or types not in (ours.token_types, None):
            raise VerificationError(
                "the tokenizer and the default prompt give other ids than in transformers"
            )
        if ours.pooled_from != pooled_from:
            raise VerificationError(
                f"the package leaves {ours.pooled_from} tokens out of the pooling, and the "
                f"checkpoint {pooled_from} (include_prompt)"
            )
        prompts.append(replace(ours, token_types=types if checkpoint.is_encoder else None))
    return PooledCase(prompts, pooling)


def _lowered(text: str, tokenizer: Any) -> str:
    """A prompt may hold special tokens, which a tokenizer finds before it changes the case."""
    added = tokenizer.added_tokens_decoder.values()
    kept = "|".join(re.escape(token.content) for token in added if not token.normalized) or "(?!)"
    return re.sub(f"({kept})|.", lambda found: found[1] or found[0].lower(), text)
