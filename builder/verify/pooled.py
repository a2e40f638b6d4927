"""The texts whose embeddings or scores a pooling package is verified on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

from aotpack.builder import ops
from aotpack.builder.errors import VerificationError
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.task import Pooling
from aotpack.builder.verify.reference import Reference
from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.replay import over_tokens, relative_error

_WORD_COUNTS = (1, 4, 9, 17, 40, 300)
_QUESTION = "What is this Passage about?"


def _weighted_mean(rows: Tensor) -> Tensor:
    weights = torch.arange(1.0, len(rows) + 1)
    return weights @ rows / weights.sum()


_METHODS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    "mean": lambda rows: rows.mean(dim=0),
    "mean_sqrt_length": lambda rows: rows.sum(dim=0) / len(rows) ** 0.5,
    "weighted_mean": _weighted_mean,
    "max": lambda rows: rows.amax(dim=0),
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
        vector = _METHODS[self.pooling.method](reference.hidden_rows(inputs))
        for weight, bias, activation in self.pooling.dense_layers:
            vector = functional.linear(vector, weight.values(), bias.values() if bias else None)
            vector = ops.ACTIVATIONS[activation](vector) if activation else vector
        return vector


def pooled_case(
    checkpoint: Checkpoint, tokenizer: Tokenizer, prose: str, max_length: int
) -> PooledCase:
    """Texts of mixed length, and for a classifier pairs too. `tokenizer` is the package's."""
    pooling, words = checkpoint.pooling, prose.split()
    assert pooling
    tokenizer = Tokenizer.from_str(tokenizer.to_str())
    tokenizer.enable_truncation(max_length)
    prompts = []
    for index, count in enumerate(_WORD_COUNTS):
        is_pair = pooling.task == "classify" and index % 2
        passage = " ".join(words[7 * index :][:count])
        texts: Any = [_QUESTION, passage] if is_pair else [passage]
        ours = tokenizer.encode(*texts)
        theirs: Any = checkpoint.tokenizer(
            *(text.lower() if pooling.lower_case else text for text in texts),
            truncation=True,
            max_length=max_length,
        )
        types = theirs.get("token_type_ids") if is_pair else None
        if ours.ids != theirs["input_ids"] or types not in (ours.type_ids, None):
            raise VerificationError("the tokenizer gives other ids than in transformers")
        prompts.append(Prompt(ours.ids, token_types=types if checkpoint.is_encoder else None))
    return PooledCase(prompts, pooling)
