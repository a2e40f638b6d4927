"""Has the model write its own calibration text, so that a build needs no data set."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from aotpack.builder.errors import BuildError
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.calibration.interpreter import Cache, Interpreter
from aotpack.builder.quantization.calibration.texts import Texts
from aotpack.builder.source.text_settings import TextSettings
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.chat_template import ChatTemplate

_ONE_CHAT_IN = 4
_MARK = "\ue000"  # a character for private use, which no template holds


def prompts(text: TextSettings, count: int, vocab_size: int, length: int) -> list[list[int]]:
    """Each ends in a token drawn at random. Some are the start of a user's turn in a chat."""
    tokenizer, random = text.tokenizer, torch.Generator().manual_seed(0)
    marked = tokenizer.encode("a")
    plain = chat = marked.ids[: [*marked.special_tokens_mask, 0].index(0)]
    if template := text.chat["templates"].get("default"):
        with suppress(RequestError):  # it wants other messages than this
            turn = [{"role": "user", "content": _MARK}]
            rendered = ChatTemplate(template, text.chat["special_tokens"]).render(turn, {})
            chat = tokenizer.encode(rendered.partition(_MARK)[0], add_special_tokens=False).ids
    # Tokenizers number their common tokens first.
    common = max(1, min(vocab_size, tokenizer.get_vocab_size()) // 4)
    firsts = torch.randint(common, (count,), generator=random).tolist()
    starts = [plain if index % _ONE_CHAT_IN else chat for index in range(count)]
    return [
        [*(token for token in start[: length // 4] if token < vocab_size), first]
        for start, first in zip(starts, firsts, strict=True)
    ]


def unwritten(starts: Sequence[list[int]], length: int) -> Texts:
    return Texts(torch.tensor([start + [-1] * (length - len(start)) for start in starts]))


def generate(model: Interpreter, texts: Texts, progress: Progress) -> None:
    """Replaces each id of -1 with one sampled from the model's unaltered distribution."""
    ids, random = texts.ids, torch.Generator().manual_seed(0)
    cache = model.new_cache(*ids.shape)
    for position in range(1, ids.shape[1]):
        logits = model.run(model.inputs(texts[:, position - 1 : position], position - 1), cache)
        bounds = logits.softmax(dim=-1, dtype=torch.float32).cumsum_(dim=-1)
        if not bounds[:, -1].isfinite().all():
            raise BuildError("the model's logits are not finite: the weights are broken")
        draws = torch.rand(len(ids), 1, generator=random) * bounds[:, -1:]
        drawn = torch.searchsorted(bounds, draws)[:, 0]
        ids[:, position] = torch.where(ids[:, position] < 0, drawn, ids[:, position])
        _read_images_again(model, texts, position, cache)
        progress.advance()


def _read_images_again(model: Interpreter, texts: Texts, position: int, cache: Cache) -> None:
    """Tokens that came one at a time saw nothing ahead. So where an image that attends both ways
    ends at this position, its text runs again at once, and its cache is written over."""
    if (lookahead := texts.added.get("lookahead")) is None:
        return
    for index in (lookahead[:, position - 1, 0] == 1).nonzero()[:, 0].tolist():
        own = slice(index, index + 1)
        inputs = model.inputs(texts[own, : position + 1], last_row_only=True)
        model.run(inputs, {node: x[:, own] for node, x in cache.items()})
