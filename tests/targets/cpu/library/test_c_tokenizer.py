"""The C library's tokenizer against `tokenizers`."""

import itertools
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
)

from aotpack.runtime.inputs.special_tokens import SpecialTokenSplitter
from aotpack.runtime.outputs.detokenizer import Detokenizer
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build.tables.graphemes import cluster_counter
from aotpack.targets.cpu.build.tables.tokenizer import tokenizer_tables
from aotpack.targets.cpu.run.description import TOKENIZER_TABLES
from support import packages
from support.c_library import LibraryError, Model, run_tool
from support.tokenizer_styles import ADDED, STYLES, byte_level, make_tokenizer, random_text

PUBLISHED = Path(__file__).parents[5] / "shared" / "checkpoints" / "published"
FAST = {"qwen", "qwen3_5", "llama3", "smollm", "roberta", "tekken"}
FAST |= {"llama2", "mistral", "gemma", "uncased", "unigram"}


def marked(styles):
    return [pytest.param(x, marks=() if x in FAST else pytest.mark.slow) for x in styles]


class Ours:
    def __init__(self, program, tokenizer, folder, placeholders=()):
        self.command = program, folder / "tokenizer.bin"
        saved = tokenizer if isinstance(tokenizer, str) else tokenizer.to_str()
        self.command[1].write_bytes(tokenizer_tables(saved, placeholders))

    def encode(self, texts):
        given = "\0".join([*texts, ""]).encode(errors="surrogateescape")
        output = run_tool(*self.command, "encode", input=given)
        return [list(map(int, line.split())) for line in output.splitlines()]

    def decode(self, sequences):
        """The text of each token after the first, which stands for a prompt."""
        lines = "".join(" ".join(map(str, ids)) + "\n" for ids in sequences)
        output = run_tool(*self.command, "decode", input=lines.encode()).decode()
        return [
            [bytes.fromhex(text).decode() for text in line.split(" ")[:-1]]
            for line in output.splitlines()
        ]


@pytest.fixture
def ours(sanitized, tmp_path):
    return lambda tokenizer, *more: Ours(sanitized("tokenize"), tokenizer, tmp_path, *more)


def assert_encodes_alike(ours, tokenizer, texts):
    for text, ids in zip(texts, ours.encode(texts), strict=True):
        assert ids == tokenizer.encode(text).ids, ascii(text[:400])


def streamed(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer, ids[:1], skip_special=True)
    *texts, last = map(detokenizer.push, ids[1:])
    return [*texts, last + detokenizer.flush()]


def so_far(texts):
    """Python finds the start of a surrogate invalid one byte later, so its U+FFFD may lag."""
    *earlier, whole = itertools.accumulate(texts)
    return [*(text.rstrip("\ufffd") for text in earlier), whole]


def assert_alike(ours, tokenizer, count):
    rng = random.Random(1)
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    assert_encodes_alike(ours, tokenizer, [random_text(rng, added) for _ in range(count)])
    size = tokenizer.get_vocab_size()
    ranges = [(0, 300), (0, size), (size - 12, size + 2)]
    sequences = [[rng.randrange(*rng.choice(ranges)) for _ in range(12)] for _ in range(count)]
    for ids, texts in zip(sequences, ours.decode(sequences), strict=True):
        expected = streamed(tokenizer, ids)
        assert so_far(texts) == so_far(expected), list(map(tokenizer.id_to_token, ids))


@pytest.mark.parametrize(
    ("style", "count"),
    [
        *((x, 1000) for x in sorted(FAST)),
        *(pytest.param(x, 10_000, marks=pytest.mark.slow) for x in STYLES),
    ],
)
def test_random_text_and_random_tokens(ours, style, count):
    tokenizer = make_tokenizer(style)
    assert_alike(ours(tokenizer), tokenizer, count)


@pytest.mark.parametrize(
    "style", marked(["qwen", "llama2", "uncased", "unigram", "prefixed", "mistral", "phi3", "e5"])
)
def test_only_markup_spells_special_tokens_and_placeholders(ours, style):
    tokenizer, rng = make_tokenizer(style), random.Random(3)
    tokenizer.add_tokens([AddedToken("<image>", normalized=False)])
    splitter = SpecialTokenSplitter(tokenizer, "", ["<image>"])
    marks = ["<s>", "</s>", "<mask>", "<think>", "<image>"]
    words = [*ADDED, "<image>", "<ima", "ge>"]
    turns = [
        (rng.choice(marks), random_text(rng, words), random_text(rng, words)) for _ in range(500)
    ]
    texts = [f"{mark}\udcff{a}\udcff\udcff{b}\udcff{mark}" for mark, a, b in turns]
    tables = ours(tokenizer, [tokenizer.token_to_id("<image>")])
    for (mark, *parts), ids in zip(turns, tables.encode(texts), strict=True):
        rendered = splitter.with_aliases(mark + "".join(splitter.escaped(parts)) + mark)
        assert ids == splitter.tokenizer.encode(rendered).ids, ascii((mark, parts))


def test_the_first_releases_tables_still_serve(ours):
    package = Package.open(Path(__file__).parents[3] / "fixtures" / "format-1-cpu-recurrent.pkg")
    tokenizer = Tokenizer.from_str(package.text("tokenizer.json"))
    tables = ours(tokenizer)
    tables.command[1].write_bytes(package.view(TOKENIZER_TABLES))
    assert_alike(tables, tokenizer, 500)


@pytest.mark.parametrize(
    "model",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("openai-community/gpt2", marks=pytest.mark.slow),
        pytest.param("FacebookAI/roberta-base", marks=pytest.mark.slow),
        pytest.param("answerdotai/ModernBERT-base", marks=pytest.mark.slow),
    ],
)
def test_a_real_tokenizer(ours, model):
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    assert_alike(tables := ours(tokenizer), tokenizer, 2000)
    assert tables.command[1].stat().st_size < 1_200_000


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "google-bert/bert-base-multilingual-cased",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_a_real_wordpiece_or_unigram(ours, model):
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer, rng = Tokenizer.from_str(tokenizer.to_str()), random.Random(4)
    assert_alike(tables := ours(tokenizer), tokenizer, 10_000)
    ids = range(tokenizer.get_vocab_size())
    assert_encodes_alike(
        tables, tokenizer, [tokenizer.decode(rng.sample(ids, 20)) for _ in range(3000)]
    )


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
@pytest.mark.parametrize("style", ["qwen", "qwen3_5", "smollm", "tekken"])
def test_every_character_is_in_its_class(ours, style):
    """These merges join a mark of each class to any byte, wherever the two share a word."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(mark, byte) for mark in "x7!ĉ" for byte in alphabet]
    merges += [(byte, "q") for byte in alphabet if byte not in "x7!ĉ"]
    vocab = {token: id for id, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = byte_level(style, vocab, merges)
    texts = with_every_character("x{0}7{0}!{0}\t{0}\t'{0}q {0}Xq")
    assert_encodes_alike(ours(tokenizer), tokenizer, texts)


def with_every_character(form):
    points = [*range(1, 0xD800), *range(0xE000, 0x20000), *range(0x20000, 0x110000, 37)]
    points += [
        plane + offset
        for plane in range(0x20000, 0x110000, 0x10000)
        for offset in (0, 1, 0xFFFD, 0xFFFE)
    ]
    lines = [form.format(chr(point)) for point in points]
    return ["\n".join(lines[start : start + 20]) for start in range(0, len(lines), 20)]


def spelling_out(normalizer, pre_tokenizer=None):
    """Its tokens are the normalized bytes, and a mark where each word begins."""
    vocab = {token: id for id, token in enumerate(["▁", *(f"<0x{x:02X}>" for x in range(256))])}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    tokenizer.normalizer = normalizer
    steps = [pre_tokenizer] if pre_tokenizer else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.Metaspace()])
    return tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("style", ["uncased", "cased", "e5", "albert", "fallback"])
def test_every_character_is_normalized_and_split_alike(ours, style):
    original = make_tokenizer(style)
    tokenizer = spelling_out(original.normalizer, original.pre_tokenizer)
    tokenizer.add_tokens([AddedToken("<a>", single_word=True, rstrip=True, normalized=False)])
    assert_encodes_alike(ours(tokenizer), tokenizer, with_every_character("a{0}b{0}\u0301<a>{0}"))


@pytest.mark.slow
def test_a_charsmap_sees_the_same_grapheme_clusters(ours):
    tokenizer, rng = spelling_out(cluster_counter()), random.Random(5)
    parts = "a\r\n\x85\u0301\u0301\u200d\u200c©😀\u0600\u0915\u094d\u093c\u0903"
    parts += "\u1100\u1161\u11a8가각\U0001f1e9"
    texts = ["".join(rng.choices(parts, k=12)) for _ in range(50_000)]
    texts += with_every_character(
        "a{0}\u0301 {0}a©\u200d{0}\u0301\u0915{0}\u0915\u0301\u1100{0}\u0301{0}\u11a8\u0301"
    )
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


@pytest.mark.parametrize("style", marked(["qwen", "o200k", "phi3", "cased", "e5"]))
def test_very_long_words(ours, style):
    """In quadratic time these would take many minutes."""
    tokenizer = make_tokenizer(style)
    texts = [unit * (100_000 // len(unit)) for unit in ("a", "A", " ", "\u0301\u0323")]
    assert_encodes_alike(ours(tokenizer), tokenizer, texts)


def altered(**attributes):
    tokenizer = make_tokenizer("qwen")
    for name, value in attributes.items():
        setattr(tokenizer.model if name == "dropout" else tokenizer, name, value)
    return tokenizer


def with_tokens(*tokens):
    tokenizer = make_tokenizer("qwen")
    tokenizer.add_tokens(list(tokens))
    return tokenizer


def with_decoders(*steps):
    tokenizer = make_tokenizer("gemma")
    tokenizer.decoder = decoders.Sequence(list(steps))
    return tokenizer


UNMATCHED = {
    "has a WordLevel model": lambda: Tokenizer(models.WordLevel({"a": 0}, "a")),
    "has no token for what is unknown": lambda: Tokenizer(models.Unigram([("a", 0)], None)),
    "gives two tokens one id": lambda: (
        Tokenizer(models.BPE({"a": 0, "b": 1}, [])).to_str().replace('"b":1', '"b":0')
    ),
    "is byte-level only in part": lambda: altered(decoder=decoders.Fuse()),
    "sets dropout": lambda: altered(dropout=0.5),
    "normalizes by Replace 'a+'": lambda: altered(normalizer=normalizers.Replace(Regex("a+"), "")),
    "splits words by Whitespace": lambda: altered(pre_tokenizer=pre_tokenizers.Whitespace()),
    "marks a text's first word only after": lambda: altered(
        pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first")
    ),
    "normalizes an added token into another": lambda: with_tokens("e\u0301!", "é!"),
    "decodes by Replace": lambda: with_decoders(decoders.Fuse(), decoders.Replace("ab", "c")),
    "has a post-processor": lambda: altered(post_processor=processors.TemplateProcessing("$A $A")),
}


@pytest.mark.parametrize("reason", UNMATCHED)
def test_a_tokenizer_that_it_cannot_match_is_refused_with_the_reason(ours, reason):
    command = [*ours(UNMATCHED[reason]()).command, "encode"]
    result = subprocess.run(command, input="a\0", capture_output=True, text=True)
    assert f"takes token ids and no text, because its tokenizer {reason}" in result.stderr


def test_such_a_model_takes_token_ids_and_gives_no_text(tiny_package, unpacked, tmp_path):
    members = {TOKENIZER_TABLES: tokenizer_tables(altered(dropout=0.5).to_str())}
    path = packages.altered(tiny_package, tmp_path / "m.pkg", members=members)
    with Model(unpacked(path)) as model:
        assert not model.info.takes_text
        answer = model.generate([1, 300], max_tokens=5, ignore_eos=True)
        assert (len(answer.token_ids), answer.text) == (5, "")
        with pytest.raises(LibraryError, match=r"UNSUPPORTED: .* its tokenizer sets dropout"):
            model.generate("Hello")
