"""Writes the files that a checkpoint would have beside its weights."""

import json
from pathlib import Path
from typing import Any

import transformers
from tokenizers import normalizers, pre_tokenizers

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.source.gguf.config import gguf_config
from aotpack.builder.source.gguf.file import GgufFile

# A file names one end token, and llama.cpp knows the others by their text.
_ENDS_OF_TURN = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|end|>", "<end_of_turn>", "<|endoftext|>"),
)
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# How a byte-level tokenizer splits text, beside the ways that transformers knows by name.
_SPLITS_AS_GPT2 = ("gpt-2", "olmo", "mpt")
_SPLITS_DIGITS_FIRST = ("smollm", "starcoder", "refact")
_MISREAD_SPLITS = ("pixtral",)  # transformers takes it for Llama 3's
# A split's name implies these too, and transformers passes over them.
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "midm-2.0", "tekken")
_LIKE_QWEN = ("qwen2", "qwen35", "deepseek-r1-qwen")


def write_settings(file: GgufFile, folder: Path) -> Path:
    # Alone in a folder, since transformers prefers any tokenizer that lies beside the file.
    (alone := folder / "model.gguf").symlink_to(file.path.absolute())
    config, tokenizer = gguf_config(file), _tokenizer(file, alone)
    alone.unlink()
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    ids = (file.metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    ends: set[Any] = {*ids, *map(tokenizer.get_added_vocab().get, _ENDS_OF_TURN)} - {None}
    sampling = {name: file.metadata.get(f"general.sampling.{k}") for k, name in _SAMPLING.items()}
    generation = {"eos_token_id": sorted(ends), **sampling}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def _tokenizer(file: GgufFile, alone: Path) -> Any:
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    try:
        tokenizer = transformers.TokenizersBackend.from_pretrained(
            alone.parent, gguf_file=alone.name
        )
    except Exception as error:  # tokenizers raises a bare Exception
        raise BuildError(f"cannot load the tokenizer of {file.name}: {error!r}") from None
    if file.metadata.get("tokenizer.ggml.model") != "gpt2":
        return tokenizer
    split, backend = file.metadata.get("tokenizer.ggml.pre", "default"), tokenizer.backend_tokenizer
    if split in _SPLITS_DIGITS_FIRST:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    elif split in _LIKE_LLAMA3:
        backend.model.ignore_merges = True
        tokenizer.add_bos_token = file.metadata.get("tokenizer.ggml.add_bos_token", True)
    elif split in _LIKE_QWEN:
        backend.normalizer = normalizers.NFC()
    elif split in _MISREAD_SPLITS or split not in (*GGUF_PRE_TOKENIZER_SPLITS, *_SPLITS_AS_GPT2):
        raise UnsupportedModelError(
            f"{file.name} splits text as {split!r} does (tokenizer.ggml.pre), which is not "
            "supported. Build from the original checkpoint."
        )
    return tokenizer
