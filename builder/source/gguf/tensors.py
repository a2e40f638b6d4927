"""Gives a GGUF file's tensors the names and the layout that transformers' models have."""

from collections import defaultdict
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from aotpack.builder.source.gguf.config import APPLIED_TENSORS
from aotpack.builder.source.gguf.file import GgufFile
from aotpack.builder.source.stored import Reader, Readers

# llama.cpp's converter joins these pairs of Qwen3.5's. The key gives the second's number of rows.
_JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
}


def gguf_tensors(file: GgufFile, model: PreTrainedModel) -> tuple[Readers, list[Any]]:
    """And the rules that rename and convert them.

    transformers has such rules for its newer architectures, and a processor for each older one.
    """
    from transformers import modeling_gguf_pytorch_utils as older
    from transformers.integrations.gguf import utils as newer

    stored = {key: read for key, read in _apart(file).items() if key not in APPLIED_TENSORS}
    if newer.is_gguf_arch_supported(file.architecture):
        return stored, newer.get_gguf_conversion_mapping(file.architecture, model.config)
    kind: Any = older.TENSOR_PROCESSORS.get(file.architecture, older.TensorProcessor)
    processor = kind(config=model.config.to_dict())
    names = older.get_gguf_hf_weights_map(model, processor)
    sources: defaultdict[str, Readers] = defaultdict(dict)
    for key, read in stored.items():
        sources[names.get(key) or names.get(key.removesuffix(".weight")) or key][key] = read
    return {name: partial(_processed, processor, names, x) for name, x in sources.items()}, []


def _apart(file: GgufFile) -> Readers:
    readers = dict(file.readers)
    for key, (joined, (first, second, size)) in product(file.readers, _JOINED.items()):
        if key.endswith(f".{joined}.weight"):
            read, rows = readers.pop(key), file.metadata[f"{file.architecture}.{size}"]
            readers[key.replace(joined, first)] = partial(_rows, read, slice(-rows))
            readers[key.replace(joined, second)] = partial(_rows, read, slice(-rows, None))
    return readers


def _rows(read: Reader, rows: slice) -> Tensor:
    return read()[rows]


def _processed(processor: Any, names: dict[str, str], sources: Readers) -> Tensor:
    joined: dict[str, Tensor] = {}  # where a processor puts a tensor that it makes of several
    for key, read in sources.items():
        result = processor.process(
            read().numpy(), key, tensor_key_mapping=names, parsed_parameters={"tensors": joined}
        )
    return joined.popitem()[1] if joined else torch.from_numpy(result.weights.copy())
