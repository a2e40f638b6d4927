"""Tiny tokenizers and chat templates of the two kinds that published models use."""

import itertools
import string

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_START_TOKEN = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('there are no tools') }}{% endif %}"
    "[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SPECIAL_TOKENS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
]
_PAIRS = list(itertools.product("aeiotnsr", string.ascii_lowercase))[:200]


def byte_level(fillers=0):
    """Like Qwen's and SmolLM's: no start token, and the special tokens last. No text gives a
    filler, but a model may write one."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in _PAIRS]
    tokens += [f"Ġword{index}" for index in range(fillers)]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.Qwen2Tokenizer(vocab, _PAIRS, eos_token="<|im_end|>")
    tokenizer.add_special_tokens({"extra_special_tokens": SPECIAL_TOKENS})
    tokenizer.chat_template = CHATML
    return tokenizer


def word_piece():
    """Like BERT's: marks around each text, type ids for a pair, and capitals kept."""
    letters = string.ascii_letters + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    tokens += [f"##{letter}" for letter in letters] + [f"##{a}{b}" for a, b in _PAIRS]
    vocab = {token: index for index, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocab, do_lower_case=False)


def marked_byte_level():
    """Like RoBERTa's: marks around each text, and no type ids."""
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokens += sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in _PAIRS]
    vocab = {token: index for index, token in enumerate(tokens)}
    return transformers.RobertaTokenizer(vocab, _PAIRS)


def ending_byte_level():
    """Like Qwen3-Embedding's, which ends each text with the token that is pooled."""
    tokenizer = byte_level()
    end = ("<|endoftext|>", tokenizer.convert_tokens_to_ids("<|endoftext|>"))
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A <|endoftext|>", "$A $B <|endoftext|>", special_tokens=[end]
    )
    return tokenizer


def byte_fallback():
    """Like Mistral's and Phi-3's: a start token, a marker for spaces, and bytes for the rest."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    merges = [("▁", letter) for letter in string.ascii_lowercase] + _PAIRS[:120]
    tokens += [*string.ascii_letters, *(a + b for a, b in merges)]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=WITH_START_TOKEN,
    )
