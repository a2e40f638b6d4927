"""Loads transformers' tokenizer, and refuses one that a tokenizer.json cannot stand for."""

import re
from pathlib import Path
from typing import Any

import transformers
from tokenizers import models
from transformers import PreTrainedConfig

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.source.json_files import read_json
from aotpack.builder.source.plain_copy import plain_copy
from aotpack.runtime.targets import how_to_install, is_installed

_MODEL_FILES = (
    *("tokenizer.model", "tiktoken.model"),
    *("sentencepiece.bpe.model", "spiece.model", "spm.model"),
)
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", *_MODEL_FILES)
_JSON_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "vocab.json"),
    *("special_tokens_map.json", "added_tokens.json"),
)
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
_LFS_POINTER = b"version https://git-lfs"
_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARIES)


def load_tokenizer(folder: Path, config: PreTrainedConfig) -> Any:
    found = [name for name in _VOCABULARIES if (folder / name).is_file()]
    if not found:
        raise BuildError("the checkpoint has no tokenizer.json")
    model_files = [name for name in found if name in _MODEL_FILES]
    if model_files and "tokenizer.json" not in found:
        _check_model_file(folder / model_files[0])
    with plain_copy(folder) as copy:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                copy, config=config, trust_remote_code=False
            )
        except Exception as error:  # tokenizers raises a bare Exception
            for name in _JSON_FILES:
                read_json(folder / name)  # unlike transformers, it names a file that is broken
            raise BuildError(f"cannot load the checkpoint's tokenizer: {error}") from error
    kind = type(tokenizer).__name__
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise BuildError(f"{kind} cannot be written as a tokenizer.json")
    # Without the files that its class reads, transformers makes an empty one and says nothing.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) <= 1:
        raise BuildError(f"{kind} finds no vocabulary in {found[0]}. Add a tokenizer.json.")
    return tokenizer


def refuse_lost_settings(tokenizer: Any, generates: bool, tokenizer_truncates: bool = True) -> None:
    """transformers applies these itself, around the tokenizer that a package holds."""
    if tokenizer.split_special_tokens:
        raise _refusal("split_special_tokens", "false")
    if not generates:
        if tokenizer_truncates and tokenizer.truncation_side != "right":
            raise _refusal("truncation_side", '"right"')
        return
    if tokenizer.sanitize_control_tokens:
        raise _refusal("sanitize_control_tokens", "false", " Then run with --split-special-tokens.")
    is_bpe = isinstance(tokenizer.backend_tokenizer.model, models.BPE)
    if tokenizer.clean_up_tokenization_spaces and (not is_bpe or getattr(tokenizer, _CLEANS_BPE)):
        raise _refusal("clean_up_tokenization_spaces", "false")


def _refusal(setting: str, plain_value: str, advice: str = "") -> UnsupportedModelError:
    return UnsupportedModelError(
        f"the tokenizer sets {setting}, which transformers applies and a package cannot. To do "
        f"without, make it {plain_value} in tokenizer_config.json in a local copy.{advice}"
    )


def _check_model_file(file: Path) -> None:
    """transformers takes any that SentencePiece cannot read for tiktoken's, and blames that."""
    content = file.read_bytes()
    if content.startswith(_LFS_POINTER):
        raise BuildError(f"{file.name} is only a Git LFS pointer. Run `git lfs pull`.")
    if _TIKTOKEN_LINE.match(content):
        if not is_installed("tiktoken"):
            raise BuildError(
                f"{file.name} is in tiktoken's format. Add the model's tokenizer.json, or "
                "`pip install tiktoken` so that transformers can convert it."
            )
        return
    try:
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from sentencepiece import sentencepiece_model_pb2
    except ImportError:
        cure = how_to_install("aotpack[build]")
        raise BuildError(f"{file.name} needs sentencepiece and protobuf: {cure}") from None
    schema: Any = sentencepiece_model_pb2
    try:
        # Its settings follow its pieces, so a file that is cut between two pieces lacks them.
        is_whole = schema.ModelProto.FromString(content).HasField("trainer_spec")
    except DecodeError:
        is_whole = False
    if not is_whole:
        raise BuildError(f"{file.name} is not a whole SentencePiece model. Download it again.")
