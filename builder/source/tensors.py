"""Reads a model's tensors one at a time, under transformers' own rules for naming them."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from aotpack.builder.errors import BuildError
from aotpack.builder.quantization.formats import Grid
from aotpack.builder.source.stored import Reader, Readers

_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class _Source(NamedTuple):
    """The stored tensors that one of the model's is made of, such as each expert's."""

    keys: list[str]
    assemble: Callable[[Mapping[str, Reader]], Tensor]


class TensorStore:
    def __init__(
        self, stored: Readers, model: PreTrainedModel, rules: Sequence[Any] | None = None
    ) -> None:
        """`rules` rename and convert the stored tensors. By default they are the model's own."""
        self._stored = stored
        self._model = model
        self._expected = model.state_dict()
        self._sources: dict[str, _Source] = {}
        self.unused: list[str] = []  # stored tensors for which the model has no place
        self._index(get_model_conversion_mapping(model) if rules is None else rules)
        self._originals = self._find_ties()

    def require_every_parameter(self) -> None:
        for name, _ in self._model.named_parameters():
            self._source(name)

    def __contains__(self, name: str) -> bool:
        return self.original(name) in self._sources

    def original(self, name: str) -> str:
        """The name under which a tied tensor is stored."""
        return self._originals.get(name, name)

    def read(self, name: str) -> Tensor:
        tensor, expected = self._source(name).assemble(self._stored), self._expected[name]
        if tensor.shape != expected.shape:
            raise BuildError(
                f"the tensor {name} has shape {list(tensor.shape)}, and config.json implies "
                f"{list(expected.shape)}"
            )
        if expected.is_floating_point() and tensor.dtype not in _FLOAT_TYPES:
            raise BuildError(
                f"the tensor {name} is quantized, to {tensor.dtype}, and config.json does not say "
                "how (quantization_config)"
            )
        return tensor

    def readers(self) -> Readers:
        """Under the model's names."""
        return {name: partial(self.read, name) for name in self._expected if name in self}

    def grid(self, name: str, grid_of: Callable[[str], Grid | None]) -> Grid | None:
        """Puts the stored tensors' grids together as their values are."""
        keys, assemble = self._source(name)
        grids = {key: grid for key in keys if (grid := grid_of(key))}
        if len(grids) < len(keys):
            return None
        return Grid(
            assemble({key: grid.scales.contiguous for key, grid in grids.items()}),
            assemble({key: grid.zero_points.contiguous for key, grid in grids.items()}),
        )

    def _source(self, name: str) -> _Source:
        if name not in self:
            raise BuildError(f"the checkpoint lacks the tensor {name}")
        return self._sources[self.original(name)]

    def _index(self, rules: Sequence[Any]) -> None:
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        prefix = self._model.base_model_prefix
        declared = self._model._keys_to_ignore_on_load_unexpected or ()
        expected_extras = [*declared, r"\.inv_freq$", r"\.position_ids$"]
        patterns: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for key in sorted(self._stored, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                key, renamings, converters, prefix, self._expected
            )
            if name not in self._expected and key in self._expected:
                name, pattern = key, None
            if name in self._expected and pattern:
                patterns[name][key] = pattern
            elif name in self._expected:
                self._sources[name] = _Source([key], partial(_as_stored, key))
            elif not (
                is_of_a_head(name, self._model)
                or any(re.search(known, name) for known in expected_extras)
                # GPTQ's writers once gave every layer a bias.
                or (key.endswith(".bias") and not self._stored[key]().any())
            ):
                self.unused.append(key)

        for first, by_key in patterns.items():
            pattern = next(iter(by_key.values()))
            converter = next(c for c in converters if pattern in c.source_patterns)
            for target in converter.target_patterns:
                name = first.replace(converter.target_patterns[0], target)
                convert = partial(self._convert, converter, first, by_key, name)
                self._sources[name] = _Source(list(by_key), convert)

    def _convert(
        self, rule: Any, first: str, patterns: dict[str, str], name: str, read: Mapping[str, Reader]
    ) -> Tensor:
        converter = copy.deepcopy(rule)
        for key, pattern in patterns.items():
            converter.add_tensor(first, key, pattern, read[key])
        result = converter.convert(first, model=self._model, config=self._model.config)[name]
        tensor: Tensor = result[0] if isinstance(result, list) else result
        return tensor

    def _find_ties(self) -> dict[str, str]:
        """As in transformers, either name may be the stored one, and unequal copies are untied."""
        originals = {}
        read = {name: partial(x.assemble, self._stored) for name, x in self._sources.items()}
        for tied, source in self._model.get_expanded_tied_weights_keys(all_submodels=True).items():
            if source not in read:
                originals[source] = tied
            elif tied not in read or read[tied]().equal(read[source]()):
                originals[tied] = source
        return originals


def is_of_a_head(name: str, model: PreTrainedModel) -> bool:
    """An embedder is the bare model, and leaves out whatever head it was trained with."""
    child = name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
    # Older vision models keep the head inside their decoder.
    is_nested = name.startswith("language_model.lm_head.") and not model.can_generate()
    return model.base_model is model and (is_nested or getattr(model, child, None) is None)


def _as_stored(key: str, read: Mapping[str, Reader]) -> Tensor:
    return read[key]()
