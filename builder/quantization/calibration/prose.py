"""Text for a model that cannot write its own: prose.txt, which a language model wrote for this."""

import itertools
from importlib.resources import files

import torch
from torch import Tensor

from aotpack.builder.quantization.calibration.texts import Texts
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.text_settings import TextSettings

_LENGTHS = (6, 64, 128, 16)  # of each batch's texts, in turn. A query may be one word.
_SHORTEST_PAIR = 64
_DRAWN = 0.1  # the share of random tokens, which stand for the words that the prose lacks


def paragraphs() -> list[str]:
    return (files(__package__) / "prose.txt").read_text(encoding="utf-8").splitlines()


def batches(
    checkpoint: Checkpoint, text: TextSettings, count: int, tokens: int, longest: int
) -> list[Texts]:
    """`count` batches of about that many tokens, or smaller ones, so as to have every length. For
    a classifier, the long texts are pairs."""
    if count < len(_LENGTHS):
        count, tokens = len(_LENGTHS), count * tokens // len(_LENGTHS)
    tokenizer, random = text.tokenizer, torch.Generator().manual_seed(0)
    vocab_size = min(checkpoint.config.get_text_config().vocab_size, tokenizer.get_vocab_size())
    encoded = tokenizer.encode(" ".join(paragraphs()), add_special_tokens=False).ids
    stream = itertools.cycle([token for token in encoded if token < vocab_size] or [0])
    takes_pairs = checkpoint.pooling is not None and checkpoint.pooling.task == "classify"
    results = []
    for wanted in itertools.islice(itertools.cycle(_LENGTHS), count):
        length = min(wanted, longest)
        frame, types = _frame(text, length, is_pair=takes_pairs and wanted >= _SHORTEST_PAIR)
        shape = (max(1, tokens // len(frame)), len(frame))
        words = torch.tensor(list(itertools.islice(stream, shape[0] * shape[1]))).view(shape)
        drawn = torch.randint(vocab_size, shape, generator=random)
        words = torch.where(torch.rand(shape, generator=random) < _DRAWN, drawn, words)
        added = {"token_types": types[None, :, None].expand(*shape, 1)}
        results.append(Texts(torch.where(frame < 0, words, frame), added))
    return results


def _frame(text: TextSettings, length: int, is_pair: bool) -> tuple[Tensor, Tensor]:
    """The tokens that the tokenizer adds, with -1 for each of a text's, and the token types."""
    sample = text.tokenizer.encode("a", "a" if is_pair else None)
    room = max(2, length - sample.sequence_ids.count(None))
    sizes = [room // 4 + 1, room - room // 4 - 1] if is_pair else [room]
    ids: list[int] = []
    types: list[int] = []
    places = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
    for sequence, run in itertools.groupby(places, key=lambda place: place[0]):
        _, own, kinds = zip(*run, strict=True)
        ids += own if sequence is None else [-1] * sizes[sequence]
        types += kinds if sequence is None else kinds[:1] * sizes[sequence]
    return torch.tensor(ids[:length]), torch.tensor(types[:length])
