"""The C library's tokenizer against `tokenizers`."""

import functools
import json
import random
import subprocess
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

from aotpack.runtime.inputs.special_tokens import SpecialTokenSplitter
from aotpack.targets.cpu.build.library_tokenizer import tokenizer_tables
from support import tokenizers as tiny
from support.c_library import run_tool

PUBLISHED = Path(__file__).parents[5] / "shared" / "checkpoints" / "published"
PATTERNS = {
    "qwen": tokenization_qwen2.PRETOKENIZE_REGEX,
    "qwen3_5": tokenization_qwen3_5.PRETOKENIZE_REGEX,
    "llama3": TikTokenConverter().pattern,
}
STYLES = [*PATTERNS, "smollm", "roberta"]
ADDED = ["<s>", "</s>", "<|end|>", "<|end|>!", "<mask>", "<think>", "é 中", "|>e"]
FRAGMENTS = [
    *("the", "rain", "in", "Spain", "aaaa", "2024", "3.14", "1234567", "?!", "...", "_", "<", "|>"),
    *("中文", "😀", "👩\u200d👧", "مرحبا", "हिन्दी", "'", "''", "'\u017f", "'\ufb06"),
    *("'s", "'S", "'t", "'RE", "'ve", "'m", "'ll", "'Ll", "'d", "'r", "'l"),
    *(" ", " ", " ", "  ", "\n", "\r\n", "\n\n", "\t", " \n "),
    *"\x04\x0b\x1c\x7f\x85\xa0\xad\u180e\u2003\u200b\u2028\u3000\ufeff\ufffd\U0010ffff",
    *"²½Ⅷ٣\u3007ae\u212b\u0958\u0344\u0f73\u1e9b\u1f82가각\u1100\u1161\u11a7\u11a8\u0b47\u0b3e",
    *"\u0301\u0302\u0308\u0313\u0323\u0327\u0334\u0345\u05b0\u093c\u3099",
]
RANGES = [(1, 0x80), (0x80, 0x500), (0x300, 0x370), (0x500, 0x3400), (0xE000, 0x20000)]


def random_text(rng, added):
    def part():
        if (choice := rng.random()) < 0.7:
            return rng.choice(FRAGMENTS if choice < 0.62 else added)
        return chr(rng.randrange(*rng.choice(RANGES)))

    return "".join(part() for _ in range(rng.randrange(24)))


@functools.cache
def trained_model():
    """Trained on whole texts, so that its merges cross words and a wrong split shows."""
    rng = random.Random(0)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator((random_text(rng, ADDED) for _ in range(3000)), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def make_tokenizer(style, vocab=None, merges=None):
    if vocab is None:
        vocab, merges = trained_model()
    if style == "llama3":  # some of its tokens cannot be reached by merging
        merges = [merge for rank, merge in enumerate(merges) if rank % 7]
    if style == "smollm":  # some bytes have no token
        vocab = {token: id for token, id in vocab.items() if "Ą" not in token}
        merges = [merge for merge in merges if "".join(merge) in vocab]
        vocab = {token: id for id, token in enumerate(vocab)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=style == "llama3"))
    tokenizer.decoder = decoders.ByteLevel()
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style not in PATTERNS)]
    if style in PATTERNS:
        steps.insert(0, pre_tokenizers.Split(Regex(PATTERNS[style]), "isolated"))
    if style == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if style.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens([*ADDED[:4], AddedToken("<mask>", lstrip=style == "roberta")])
    tokenizer.add_tokens([AddedToken(text, normalized=text != "<think>") for text in ADDED[5:]])
    start, end = ((token, tokenizer.token_to_id(token)) for token in ADDED[:2])
    if style == "llama3":
        template = processors.TemplateProcessing("<s> $A", special_tokens=[start])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    if style == "roberta":
        tokenizer.post_processor = processors.RobertaProcessing(end, start)
    return tokenizer


class Ours:
    def __init__(self, program, tokenizer, folder, placeholders=()):
        self.command = program, folder / "tokenizer.bin"
        self.command[1].write_bytes(tokenizer_tables(tokenizer.to_str(), placeholders))

    def encode(self, texts):
        given = "\0".join([*texts, ""]).encode(errors="surrogateescape")
        output = run_tool(*self.command, "encode", input=given)
        return [list(map(int, line.split())) for line in output.splitlines()]

    def decode(self, sequences):
        """Each token's text is decoded alone, which fails on a part of a character."""
        lines = "".join(" ".join(map(str, ids)) + "\n" for ids in sequences)
        output = run_tool(*self.command, "decode", input=lines.encode()).decode()
        return [
            "".join(bytes.fromhex(text).decode() for text in line.split())
            for line in output.splitlines()
        ]


@pytest.fixture
def ours(sanitized, tmp_path):
    return lambda tokenizer, *more: Ours(sanitized("tokenize"), tokenizer, tmp_path, *more)


def assert_encodes_alike(ours, tokenizer, texts):
    for text, ids in zip(texts, ours.encode(texts), strict=True):
        assert ids == tokenizer.encode(text).ids, ascii(text[:400])


def assert_alike(ours, tokenizer, count):
    rng = random.Random(1)
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    assert_encodes_alike(ours, tokenizer, [random_text(rng, added) for _ in range(count)])
    size = tokenizer.get_vocab_size()
    ranges = [(0, 300), (0, size), (size - 12, size + 2)]
    sequences = [[rng.randrange(*rng.choice(ranges)) for _ in range(12)] for _ in range(count)]
    assert ours.decode(sequences) == [tokenizer.decode(ids) for ids in sequences]


@pytest.mark.parametrize("style", STYLES)
def test_random_text_and_random_tokens(ours, style):
    tokenizer = make_tokenizer(style)
    assert_alike(ours(tokenizer), tokenizer, 2000)


@pytest.mark.parametrize("style", ["qwen", "roberta"])
def test_only_markup_spells_special_tokens_and_placeholders(ours, style):
    tokenizer, rng = make_tokenizer(style), random.Random(3)
    tokenizer.add_tokens([AddedToken("<image>", normalized=False)])
    splitter = SpecialTokenSplitter(tokenizer, "", ["<image>"])
    words = [*ADDED, "<image>", "<ima", "ge>"]
    turns = [
        (rng.choice(words[:-2]), random_text(rng, words), random_text(rng, words))
        for _ in range(500)
    ]
    texts = [f"{mark}\udcff{a}\udcff\udcff{b}\udcff{mark}" for mark, a, b in turns]
    tables = ours(tokenizer, [tokenizer.token_to_id("<image>")])
    for (mark, *parts), ids in zip(turns, tables.encode(texts), strict=True):
        rendered = splitter.with_aliases(mark + "".join(splitter.escaped(parts)) + mark)
        assert ids == splitter.tokenizer.encode(rendered).ids, ascii((mark, parts))


@pytest.mark.parametrize(
    "model",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("openai-community/gpt2", marks=pytest.mark.slow),
        pytest.param("FacebookAI/roberta-base", marks=pytest.mark.slow),
    ],
)
def test_a_real_tokenizer(ours, model):
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    assert_alike(tables := ours(tokenizer), tokenizer, 2000)
    assert tables.command[1].stat().st_size < 1_200_000


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_vl", "qwen3_5"])
def test_the_added_tokens_that_qwen_published(ours, family):
    if not PUBLISHED.is_dir():
        pytest.skip("the published settings are not beside this checkout")
    settings = json.loads((PUBLISHED / family / "tokenizer_config.json").read_text())
    tokenizer = make_tokenizer("qwen3_5" if "pretokenize_regex" in settings else "qwen")
    tokenizer.add_tokens([AddedToken(**t) for t in settings["added_tokens_decoder"].values()])
    assert_alike(ours(tokenizer), tokenizer, 5000)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["qwen", "qwen3_5", "smollm"])
def test_every_character_is_in_its_class(ours, style):
    """These merges join a mark of each class to any byte, wherever the two share a word."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(mark, byte) for mark in "x7!ĉ" for byte in alphabet]
    merges += [(byte, "q") for byte in alphabet if byte not in "x7!ĉ"]
    vocab = {token: id for id, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = make_tokenizer(style, vocab, merges)
    points = [*range(1, 0xD800), *range(0xE000, 0x20000), *range(0x20000, 0x110000, 37)]
    lines = [f"x{c}7{c}!{c}\t{c}\t'{c}q" for c in map(chr, points)]
    texts = ["\n".join(lines[start : start + 20]) for start in range(0, len(lines), 20)]
    assert_encodes_alike(ours(tokenizer), tokenizer, texts)


def test_every_mark_and_composite_is_normalized_alike(ours):
    characters = [chr(point) for point in range(1, 0x30000) if not 0xD800 <= point < 0xE000]
    marks = [c for c in characters if unicodedata.combining(c)]
    composites = [c for c in characters if not unicodedata.is_normalized("NFD", c)]
    composites = [c for c in composites if not "가" < c < "힣" or ord(c) % 29 == 0]
    rng = random.Random(2)
    texts = [
        f"{c} {unicodedata.normalize('NFD', c)} {c}{''.join(rng.choices(marks, k=3))}"
        for c in composites + marks
    ]
    tokenizer = make_tokenizer("qwen")
    assert_encodes_alike(ours(tokenizer), tokenizer, texts)


def test_very_long_words(ours):
    """In quadratic time these would take many minutes."""
    tokenizer = make_tokenizer("qwen")
    texts = [unit * (100_000 // len(unit)) for unit in ("a", " ", "\u0301\u0323")]
    assert_encodes_alike(ours(tokenizer), tokenizer, texts)


def altered(**attributes):
    tokenizer = make_tokenizer("qwen")
    for name, value in attributes.items():
        setattr(tokenizer.model if name == "dropout" else tokenizer, name, value)
    return tokenizer


def with_token(token):
    tokenizer = make_tokenizer("qwen")
    tokenizer.add_tokens([token])
    return tokenizer


UNMATCHED = {
    "is not a byte-level BPE": lambda: tiny.byte_fallback().backend_tokenizer,
    "sets dropout": lambda: altered(dropout=0.5),
    "normalizes by NFKC": lambda: altered(normalizer=normalizers.NFKC()),
    "splits words": lambda: altered(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "has an added token with rstrip": lambda: with_token(AddedToken("<a>", rstrip=True)),
    "normalizes an added token": lambda: with_token(AddedToken("e\u0301", normalized=True)),
    "has a post-processor": lambda: altered(post_processor=processors.TemplateProcessing("$A $A")),
}


@pytest.mark.parametrize("reason", UNMATCHED)
def test_a_tokenizer_that_it_cannot_match_is_refused_with_the_reason(ours, reason):
    command = [*ours(UNMATCHED[reason]()).command, "encode"]
    result = subprocess.run(command, input="a\0", capture_output=True, text=True)
    assert f"takes token ids and no text, because its tokenizer {reason}" in result.stderr
