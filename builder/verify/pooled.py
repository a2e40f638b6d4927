"""The texts whose embeddings or scores a pooling package is verified on."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aotpack.builder import ops
from aotpack.builder.errors import VerificationError
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.pooling_chat import source_template, takes_parts
from aotpack.builder.source.task import Pooling
from aotpack.builder.verify.picture import draw_picture
from aotpack.builder.verify.reference import Reference
from aotpack.runtime.engine.request import Prompt
from aotpack.runtime.inputs.messages import Message, with_parts
from aotpack.runtime.inputs.pooling_chats import ChatOptions, Pair
from aotpack.runtime.inputs.pooling_prompts import pooling_prompts, with_chats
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
    # By a prompt's index, what the model takes for its image.
    image_inputs: Mapping[int, Mapping[str, Tensor]] = field(default_factory=dict)
    score_rows: Tensor | None = None  # of the model's head, for `score_tokens`

    def expected(self, reference: Reference) -> Tensor:
        return torch.stack([self._pooled(reference, i) for i in range(len(self.prompts))])

    def error(self, result: Tensor, expected: Tensor, with_experts: bool) -> float:
        if self.pooling.task == "embed":
            return relative_error(result.numpy(), expected.numpy(), with_experts)
        # One text's scores are too few to have a spread.
        squares = (result - expected).square().mean(dim=1) / expected.square().mean()
        return over_tokens(squares.numpy(), with_experts)

    def _pooled(self, reference: Reference, index: int) -> Tensor:
        prompt = self.prompts[index]
        inputs = {"input_ids": torch.tensor([prompt.token_ids]), **self.image_inputs.get(index, {})}
        if prompt.token_types:
            inputs["token_type_ids"] = torch.tensor([prompt.token_types])
        if self.pooling.score_tokens:
            return self._score_by_logits(reference, inputs)
        if self.pooling.task == "classify":
            return reference.logits(inputs)
        rows = reference.hidden_rows(inputs)[prompt.pooled_from :]
        places = torch.arange(1.0, len(rows) + 1) + prompt.pooled_from
        vector = _METHODS[self.pooling.method](rows, places)
        for weight, bias, activation in self.pooling.dense_layers:
            vector = functional.linear(vector, weight.values(), bias.values() if bias else None)
            vector = ops.ACTIVATIONS[activation](vector) if activation else vector
        return vector[: self.pooling.truncate_dim]

    def _score_by_logits(self, reference: Reference, inputs: Mapping[str, Tensor]) -> Tensor:
        """A package keeps these rows as they were, even where it rounds a tied embedding."""
        tokens, rows = list(self.pooling.score_tokens), self.score_rows
        assert rows is not None

        def with_original_rows(head: Any, arguments: tuple[Tensor], logits: Tensor) -> None:
            bias = None if head.bias is None else head.bias[tokens]
            logits[..., tokens] = functional.linear(arguments[0], rows, bias)

        head = reference.model.get_output_embeddings()
        with head.register_forward_hook(with_original_rows, prepend=True):
            logits = reference.logits(inputs)[-1, tokens]
        return logits[:1] - logits[1:].sum()


def pooled_case(
    checkpoint: Checkpoint, processor: InputProcessor, prose: str, max_length: int
) -> PooledCase:
    """Texts of mixed length, for a classifier pairs too, and for a vision model a picture. Each
    has any default prompt."""
    pooling = checkpoint.pooling
    assert pooling
    words = prose.split()
    passages = [" ".join(words[7 * index :][:count]) for index, count in enumerate(_WORD_COUNTS)]
    make = _chat_prompts if pooling.chat else _plain_prompts
    prompts, image_inputs = make(checkpoint, processor, passages, max_length), {}
    if vision := checkpoint.vision:
        picture = draw_picture()
        parts = {"content": [{"type": "image", "image": picture}]}
        given = Pair(_QUESTION, parts) if pooling.task == "classify" and pooling.chat else parts
        chats = with_chats(processor, [given], ChatOptions(None, vision.sample_pixels._asdict()))
        (prompt,) = pooling_prompts(processor, chats, sys.maxsize)
        image_inputs[len(prompts)] = vision.reference_inputs(
            picture, torch.tensor([prompt.token_ids])
        )
        prompts.append(prompt)
    return PooledCase(prompts, pooling, image_inputs, _score_rows(checkpoint))


def _score_rows(checkpoint: Checkpoint) -> Tensor | None:
    assert checkpoint.pooling
    if not (tokens := checkpoint.pooling.score_tokens):
        return None
    head = checkpoint.skeleton.get_output_embeddings()
    path = next(path for path, module in checkpoint.skeleton.named_modules() if module is head)
    return checkpoint.tensors.read(f"{path}.weight")[list(tokens)].float()


def _chat_prompts(
    checkpoint: Checkpoint, processor: InputProcessor, passages: list[str], max_length: int
) -> list[Prompt]:
    """Their tokens are held to transformers' own rendering, before any are cut."""
    pooling, spec = checkpoint.pooling, processor.pooling
    assert pooling and pooling.chat and spec
    template, tokenizer, prompts = source_template(checkpoint), checkpoint.tokenizer, list[Prompt]()
    for passage in passages:
        given = Pair(_QUESTION, passage) if pooling.task == "classify" else passage
        turns = given._asdict() if isinstance(given, Pair) else {"user": given}
        turns = {"system": pooling.default_prompt, **turns}
        messages: list[Message] = [
            {"role": x, "content": text} for x, text in turns.items() if text
        ]
        text = tokenizer.apply_chat_template(
            list(map(with_parts, messages)) if takes_parts(checkpoint) else messages,
            chat_template=template,
            tokenize=False,
            **pooling.chat.variables,
        )
        text = _lowered(text, tokenizer) if pooling.lower_case else text
        theirs = tokenizer(
            text, add_special_tokens=spec["chat"]["add_special_tokens"], verbose=False
        )
        chats = with_chats(processor, [given], ChatOptions())
        (whole,) = pooling_prompts(processor, chats, sys.maxsize)
        if whole.token_ids != theirs["input_ids"]:
            raise VerificationError(
                "the chat template or the tokenizer gives other ids than in transformers"
            )
        prompts += pooling_prompts(processor, chats, max_length, truncate_to=max_length)
    return prompts


def _plain_prompts(
    checkpoint: Checkpoint, processor: InputProcessor, passages: list[str], max_length: int
) -> list[Prompt]:
    pooling = checkpoint.pooling
    assert pooling

    def tokenized(*texts: str) -> Any:
        cased = [_lowered(t, checkpoint.tokenizer) if pooling.lower_case else t for t in texts]
        return checkpoint.tokenizer(*cased, truncation=True, max_length=max_length)

    pooled_from = 0
    if pooling.default_prompt and not pooling.include_prompt:
        ids = tokenized(pooling.default_prompt)["input_ids"]
        pooled_from = len(ids) - (bool(ids) and ids[-1] in checkpoint.tokenizer.all_special_ids)
    prompts = []
    for index, passage in enumerate(passages):
        is_pair = pooling.task == "classify" and index % 2
        given = Pair(_QUESTION, passage) if is_pair else passage
        first, *rest = [_QUESTION, passage] if is_pair else [passage]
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
    return prompts


def _lowered(text: str, tokenizer: Any) -> str:
    """A prompt may hold special tokens, which a tokenizer finds before it changes the case."""
    added = tokenizer.added_tokens_decoder.values()
    kept = "|".join(re.escape(token.content) for token in added if not token.normalized) or "(?!)"
    return re.sub(f"({kept})|.", lambda found: found[1] or found[0].lower(), text)
