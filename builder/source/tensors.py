"""Reads a model's tensors one at a time, under transformers' own rules for naming them."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from aotpack.builder.errors import BuildError

_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class _Piece(NamedTuple):
    """A stored tensor that a converter takes, such as one expert's."""

    key: str
    pattern: str
    read: Callable[[], Tensor]


class TensorStore:
    def __init__(self, files: Sequence[Path], model: PreTrainedModel) -> None:
        self._model = model
        self._expected = model.state_dict()
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self.unused: list[str] = []  # stored tensors for which the model has no place
        self._index({key: file for file in files for key in _keys(file)})
        self._originals = self._find_ties()
        for name, _ in model.named_parameters():
            if name not in self:
                raise BuildError(f"the checkpoint lacks the tensor {name}")

    def __contains__(self, name: str) -> bool:
        return self.original(name) in self._readers

    def original(self, name: str) -> str:
        """The name under which a tied tensor is stored."""
        return self._originals.get(name, name)

    def read(self, name: str) -> Tensor:
        tensor, expected = self._readers[self.original(name)](), self._expected[name]
        if tensor.shape != expected.shape:
            raise BuildError(
                f"the tensor {name} has shape {list(tensor.shape)}, and config.json implies "
                f"{list(expected.shape)}"
            )
        if expected.is_floating_point() and tensor.dtype not in _FLOAT_TYPES:
            raise BuildError(f"the tensor {name} is already quantized, to {tensor.dtype}")
        return tensor

    def _index(self, files: dict[str, Path]) -> None:
        rules = get_model_conversion_mapping(self._model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        prefix = self._model.base_model_prefix
        declared = self._model._keys_to_ignore_on_load_unexpected or ()
        expected_extras = [*declared, r"\.inv_freq$", r"\.position_ids$"]
        pieces: defaultdict[str, list[_Piece]] = defaultdict(list)
        for key in sorted(files, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                key, renamings, converters, prefix, self._expected
            )
            if name not in self._expected and key in self._expected:
                name, pattern = key, None
            read = partial(read_tensor, files[key], key)
            if name in self._expected and pattern:
                pieces[name].append(_Piece(key, pattern, read))
            elif name in self._expected:
                self._readers[name] = read
            elif not self._is_of_a_head(name) and not any(
                re.search(known, name) for known in expected_extras
            ):
                self.unused.append(key)

        for first, group in pieces.items():
            converter = next(c for c in converters if group[0].pattern in c.source_patterns)
            for target in converter.target_patterns:
                name = first.replace(converter.target_patterns[0], target)
                self._readers[name] = partial(self._convert, converter, first, group, name)

    def _is_of_a_head(self, name: str) -> bool:
        """An embedder is the bare model, and leaves out whatever head it was trained with."""
        model = self._model
        child = name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
        return model.base_model is model and getattr(model, child, None) is None

    def _convert(self, rule: Any, first: str, pieces: list[_Piece], name: str) -> Tensor:
        converter = copy.deepcopy(rule)
        for key, pattern, read in pieces:
            converter.add_tensor(first, key, pattern, read)
        result = converter.convert(first, model=self._model, config=self._model.config)[name]
        tensor: Tensor = result[0] if isinstance(result, list) else result
        return tensor

    def _find_ties(self) -> dict[str, str]:
        """As in transformers, either name may be the stored one, and unequal copies are untied."""
        originals = {}
        for tied, source in self._model.get_expanded_tied_weights_keys(all_submodels=True).items():
            if source not in self._readers:
                originals[source] = tied
            elif tied not in self._readers or self._readers[tied]().equal(self._readers[source]()):
                originals[tied] = source
        return originals


def _keys(file: Path) -> list[str]:
    try:
        with safe_open(file, framework="pt") as tensors:
            return list(tensors.keys())
    except (SafetensorError, OSError) as error:
        raise BuildError(
            f"{file} is not a whole safetensors file ({error}). Download it again."
        ) from None


def read_tensor(file: Path, key: str) -> Tensor:
    # Opened anew each time, so that the pages of the tensors read so far leave the process.
    try:
        with safe_open(file, framework="pt") as tensors:
            tensor: Tensor = tensors.get_tensor(key)
    except SafetensorError as error:
        raise BuildError(f"cannot read the tensor {key} from {file}: {error}") from None
    return tensor
