"""One source model, as the rest of the builder sees it."""

import os
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from aotpack.builder.source.files import CheckpointFiles
from aotpack.builder.source.pooling import Convert, find_pooling, is_encoder
from aotpack.builder.source.skeleton import make_skeleton, model_class, read_config
from aotpack.builder.source.tensors import TensorStore
from aotpack.builder.source.tokenizer import load_tokenizer
from aotpack.builder.source.vision import adapter_class
from aotpack.builder.weights import Weight


class Checkpoint:
    def __init__(
        self, model: str | os.PathLike[str], revision: str | None = None, convert: Convert = None
    ) -> None:
        self.files = CheckpointFiles(model, revision)
        self.config = read_config(self.files)
        self.pooling = find_pooling(self.files, self.config, convert)
        self.is_encoder = bool(self.pooling) and is_encoder(self.config)
        self.model_class = model_class(self.config, self.pooling)
        self.skeleton = make_skeleton(self.model_class, self.config)
        adapter = adapter_class(self.config)
        self.vision = adapter(self.files.folder, self.skeleton) if adapter else None
        self._originals: dict[tuple[object, ...], Weight] = {}
        buffers = dict(self.skeleton.named_buffers(remove_duplicate=False))
        self._unsaved_buffers = buffers.keys() - self.skeleton.state_dict().keys()

    @cached_property
    def tensors(self) -> TensorStore:
        """The first use downloads the weights."""
        named = getattr(self.config, "transformers_weights", None)
        return TensorStore(self.files.weight_files(named), self.skeleton)

    @cached_property
    def tokenizer(self) -> Any:
        """transformers' own."""
        return load_tokenizer(self.files.folder, self.config)

    def weight(self, name: str) -> Weight:
        """The parameter or buffer of that name."""
        shape = tuple(self.skeleton.get_parameter_or_buffer(name).shape)
        return Weight(name, shape, partial(self._read, name), parameter=name)

    def original(self, weight: Weight) -> Weight:
        """One and the same object for all the weights that are tied together."""
        assert weight.parameter
        name = self._stored_name(weight.parameter)
        renamed = replace(weight, name=weight.name.replace(weight.parameter, name), parameter=name)
        key = name, weight.shape, weight.rows, weight.shape_before_swap
        return self._originals.setdefault(key, renamed)

    def _stored_name(self, parameter: str) -> str:
        return self.tensors.original(parameter)

    def _read(self, name: str) -> Tensor:
        # The config alone gives a buffer that is never saved, so reading it downloads nothing.
        if name in self._unsaved_buffers or name not in self.tensors:
            return self.skeleton.get_buffer(name)
        return self.tensors.read(name)
