"""Small tokenizers, set up as each published kind is, and random text that tries their edges."""

import base64
import functools
import json
import random
from pathlib import Path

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
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

PATTERNS = {
    "qwen": tokenization_qwen2.PRETOKENIZE_REGEX,
    "qwen3_5": tokenization_qwen3_5.PRETOKENIZE_REGEX,
    "llama3": TikTokenConverter().pattern,
    "tekken": GGUF_PRE_TOKENIZER_SPLITS["tekken"],
    "o200k": GGUF_PRE_TOKENIZER_SPLITS["gpt-4o"],
}
BYTE_LEVEL = [*PATTERNS, "smollm", "roberta", "prefixed"]
ADDED = ["<s>", "</s>", "<|end|>", "<|end|>!", "<mask>", "<think>", "é 中", "|>e"]
FRAGMENTS = [
    *("the", "rain", "in", "Spain", "aaaa", "2024", "3.14", "1234567", "?!", "...", "_", "<", "|>"),
    *("中文", "😀", "👩\u200d👧", "مرحبا", "हिन्दी", "'", "''", "'\u017f", "'\ufb06"),
    *("'s", "'S", "'t", "'RE", "'ve", "'m", "'ll", "'Ll", "'d", "'r", "'l"),
    *(" ", " ", " ", "  ", "\n", "\r\n", "\n\n", "\t", " \n "),
    *"\x04\x0b\x1c\x7f\x85\xa0\xad\u180e\u2003\u200b\u2028\u3000\ufeff\ufffd\U0010ffff",
    *"²½Ⅷ٣\u3007ae\u212b\u0958\u0344\u0f73\u1e9b\u1f82가각\u1100\u1161\u11a7\u11a8\u0b47\u0b3e",
    *"\u0301\u0302\u0308\u0313\u0323\u0327\u0334\u0345\u05b0\u093c\u3099",
    *("McDonald", "HTTPServer", "/", "\n/", "##", "do not", "n't", "▁", "<0x41>", "<unk>", "[UNK]"),
    *(
        "\uff1cs\uff1e",
        "<S>",
        *"AZ.,\u0130\u03a3\u01c5\u02b0\u2122\ufdfa\uff76\uff9e\u0600\u094d\u200d",
    ),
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


def byte_level(style, vocab=None, merges=None):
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
    steps = [pre_tokenizers.ByteLevel(style == "prefixed", use_regex=style not in PATTERNS)]
    if style in PATTERNS:
        behavior = ("removed", True) if style == "o200k" else ("isolated", False)
        steps.insert(0, pre_tokenizers.Split(Regex(PATTERNS[style]), *behavior))
    if style == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if style.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens([*ADDED[:4], AddedToken("<mask>", lstrip=style == "roberta")])
    tokenizer.add_tokens([AddedToken(text, normalized=text != "<think>") for text in ADDED[5:]])
    if style == "prefixed":
        tokenizer.add_tokens(
            [AddedToken("in", single_word=True), AddedToken("_", rstrip=True), "\n\n"]
        )
    start, end = ((token, tokenizer.token_to_id(token)) for token in ADDED[:2])
    if style == "llama3":
        template = processors.TemplateProcessing("<s> $A", special_tokens=[start])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    if style == "roberta":
        tokenizer.post_processor = processors.RobertaProcessing(end, start)
    return tokenizer


@functools.cache
def trained_characters():
    """Its vocabulary lacks the rarer characters. Its merges cross words, and spell ADDED."""
    rng = random.Random(0)
    tokenizer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=1500, min_frequency=2, show_progress=False)
    texts = [random_text(rng, ADDED).replace(" ", "▁") for _ in range(3000)]
    common = set("".join([*FRAGMENTS[:-8], *ADDED, *map(chr, range(33, 127))]))
    tokenizer.train_from_iterator(("".join(filter(common.__contains__, x)) for x in texts), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [tuple(merge) for merge in model["merges"]]


def numbered(*tokens):
    return {token: id for id, token in enumerate(dict.fromkeys(tokens))}


def finished(tokenizer, *specials, **options):
    tokenizer.add_special_tokens([*specials, *(AddedToken(text, **options) for text in ADDED[:4])])
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True, normalized=False)])
    tokenizer.add_tokens([AddedToken(text, normalized=text != "<think>") for text in ADDED[5:]])
    marks = [(token, tokenizer.token_to_id(token)) for token in ADDED[:2]]
    pair = "<s> $A </s> $B:1 </s>:1"
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, marks)
    return tokenizer


def sentencepiece_bpe(style):
    tokens, merges = trained_characters()
    last_byte = 0xEE if style in ("phi3", "unfused") else 0xFF  # so some characters are unknown
    vocab = numbered("<unk>", *(f"<0x{byte:02X}>" for byte in range(last_byte + 1)), *tokens)
    if style == "unfused":
        merges = [merge for rank, merge in enumerate(merges) if rank % 7]
    settings = {"fuse_unk": style != "unfused", "ignore_merges": style == "unfused"}
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True, **settings)
    )
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if style == "gemma":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    elif style == "mistral":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif style == "unfused":
        tokenizer.normalizer = normalizers.NFKD()
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    tokenizer.decoder = decoders.Sequence(decoding + [decoders.Strip(" ", 1)] * (style != "gemma"))
    return finished(tokenizer, "<unk>", normalized=style == "llama2", rstrip=style == "phi3")


def wordpiece(style):
    tokens = trained_characters()[0]
    vocab = numbered("[UNK]", *tokens, *(f"##{token}" for token in tokens[::-1] if token != "q"))
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]", max_input_chars_per_word=12))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=style == "uncased")
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return finished(tokenizer, "[UNK]", normalized=style == "uncased")


def published_charsmap():
    saved = json.loads(Path(hf_hub_download("google-t5/t5-small", "tokenizer.json")).read_text())
    return normalizers.Precompiled(base64.b64decode(saved["normalizer"]["precompiled_charsmap"]))


def unigram(style):
    """Its scores often tie, and some are far below an unknown character's."""
    rng = random.Random(0)
    bytewise = [f"<0x{byte:02X}>" for byte in range(0xEF)] * (style == "fallback")
    tokens = [x for x in trained_characters()[0] if x not in ("n", "S")]
    scored = [
        (x, -rng.choice([1, 2, 3, 5, 40, rng.random() * 9])) for x in [*bytewise, *tokens, "e"]
    ]
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), *scored], 0, style == "fallback"))
    spaces = [
        normalizers.Strip(style == "fallback", True),
        normalizers.Replace(Regex(" {2,}"), "▁"),
    ]
    splitting = [pre_tokenizers.WhitespaceSplit()] * (style == "xlm_roberta")
    scheme = "never" if style == "fallback" else "always"
    if style == "albert":
        accents = [normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()]
        steps = [normalizers.Replace("''", '"'), *accents, normalizers.Nmt()]
    else:
        steps = (
            [] if style == "unigram" else [normalizers.NFKC() if bytewise else published_charsmap()]
        )
    tokenizer.normalizer = normalizers.Sequence(steps + spaces * (not splitting))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splitting, pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return finished(tokenizer, *["<unk>"] * (style != "fallback"), normalized=False)


STYLES = {
    **dict.fromkeys(BYTE_LEVEL, byte_level),
    **dict.fromkeys(["llama2", "mistral", "phi3", "gemma", "unfused"], sentencepiece_bpe),
    **dict.fromkeys(["uncased", "cased"], wordpiece),
    **dict.fromkeys(["unigram", "xlm_roberta", "e5", "albert", "fallback"], unigram),
}


def make_tokenizer(style):
    """Saved and loaded, as a package's is."""
    return Tokenizer.from_str(STYLES[style](style).to_str())
