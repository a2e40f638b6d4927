"""One source model, as the rest of the builder sees it."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.progress import Progress
from aotpack.builder.quantization.formats import Grid
from aotpack.builder.source.files import CheckpointFiles, Location
from aotpack.builder.source.gguf.tensors import gguf_tensors
from aotpack.builder.source.lora.adapter import Lora
from aotpack.builder.source.lora.merge import AdaptedModel
from aotpack.builder.source.pooling import Convert, find_pooling, is_encoder
from aotpack.builder.source.quantized.method import Dequantized
from aotpack.builder.source.skeleton import make_on_meta, make_skeleton, model_class, read_config
from aotpack.builder.source.stored import Readers, readers_of
from aotpack.builder.source.tensors import TensorStore
from aotpack.builder.source.text_half import drop_timm_tower, has_tower
from aotpack.builder.source.tokenizer import load_tokenizer
from aotpack.builder.source.vision import adapter_class
from aotpack.builder.weights import Weight


class Checkpoint:
    def __init__(
        self,
        model: Location,
        revision: str | None = None,
        convert: Convert = None,
        lora: Location | None = None,
        progress: Progress | None = None,
        language_model_only: bool = False,
    ) -> None:
        self.files = CheckpointFiles(model, revision, lora, progress)
        self.config, self._method = read_config(self.files)
        self.is_text_half = language_model_only and has_tower(self.config)
        if self.is_text_half:
            drop_timm_tower(self.config)
        self.lora = Lora(self.files) if self.files.adapter else None
        if self.lora:
            self.lora.set_task(self.config)
        adapted_to_classify = bool(self.lora and self.lora.classifies)
        vision = None if language_model_only else adapter_class(self.config)
        self.pooling = find_pooling(
            self.files, self.config, convert, adapted_to_classify, bool(vision)
        )
        self.is_encoder = bool(self.pooling) and is_encoder(self.config)
        self.model_class = model_class(self.config, self.pooling, language_model_only)
        if self.lora:
            self.lora.set_vocab_size(self.config, make_on_meta(self.model_class, self.config))
        self.skeleton = make_skeleton(self.model_class, self.config)
        self._refuse_transposed_levels()
        self.vision = vision(self.files.folder, self.skeleton) if vision else None
        self._originals: dict[tuple[object, ...], Weight] = {}
        self._buffers = dict(self.skeleton.named_buffers(remove_duplicate=False)).keys()
        self._unsaved_buffers = self._buffers - self.skeleton.state_dict().keys()

    @property
    def quantization(self) -> str | None:
        """The form that its weights come in, unless they are plain floats."""
        if self.files.gguf:
            return "gguf"
        return self._method.name if self._method else None

    @cached_property
    def tensors(self) -> TensorStore:
        """As floats, with any adapter merged. The first use downloads the weights."""
        tensors = self.base_tensors
        if self.lora:
            tensors = TensorStore(self.adapted_model().merged_readers(), self.skeleton, rules=())
        if not self.is_text_half:  # which names a missing tensor only if it reads it
            tensors.require_every_parameter()
        return tensors

    @cached_property
    def base_tensors(self) -> TensorStore:
        if self.files.gguf:
            stored, rules = gguf_tensors(self.files.gguf, self.skeleton)
            return TensorStore(stored, self.skeleton, rules)
        stored = self._dequantized.readers if self._dequantized else self._stored()
        return TensorStore(stored, self.skeleton)

    def adapted_model(self) -> AdaptedModel:
        assert self.lora
        model = make_on_meta(self.model_class, self.config)
        return AdaptedModel(self.lora, model, self.base_tensors)

    @cached_property
    def tokenizer(self) -> Any:
        """transformers' own."""
        return self._load_tokenizer()

    def weight(self, name: str) -> Weight:
        """The parameter or buffer of that name."""
        shape = tuple(self.skeleton.get_parameter_or_buffer(name).shape)
        return Weight(name, shape, partial(self._read, name), parameter=name)

    def original(self, weight: Weight) -> Weight:
        """One and the same object for all the weights that are tied together."""
        assert weight.parameter
        name = self._stored_name(weight.parameter)
        renamed = replace(
            weight,
            name=weight.name.replace(weight.parameter, name),
            parameter=name,
            parameter_grid=partial(self._grid, name),
        )
        key = name, weight.shape, weight.rows, weight.shape_before_swap
        return self._originals.setdefault(key, renamed)

    def _load_tokenizer(self) -> Any:
        # Given the model's type, transformers would put that type's split in place of the file's.
        config = PreTrainedConfig() if self.files.gguf else self.config
        return load_tokenizer(self.files.folder, config)

    def _stored(self) -> Readers:
        named = getattr(self.config, "transformers_weights", None)
        return readers_of(self.files.weight_files(named))

    @cached_property
    def _dequantized(self) -> Dequantized | None:
        return Dequantized(self._method, self._stored()) if self._method else None

    def _grid(self, parameter: str) -> Grid | None:
        if self.lora or not self._dequantized:  # merging moves the weights off their levels
            return None
        return self.tensors.grid(parameter, self._dequantized.grid)

    def _refuse_transposed_levels(self) -> None:
        """A square matrix would be read the wrong way round, and nothing would notice."""
        if self._method and any(isinstance(x, Conv1D) for x in self.skeleton.modules()):
            raise UnsupportedModelError(
                f"{self.config.model_type} keeps its matrices transposed, and its quantized "
                "checkpoints are not supported. Build from the original model."
            )

    def _stored_name(self, parameter: str) -> str:
        return self.tensors.original(parameter)

    def _read(self, name: str) -> Tensor:
        # The config alone gives a buffer that is never saved, so reading it downloads nothing.
        if name in self._unsaved_buffers or (name in self._buffers and name not in self.tensors):
            return self.skeleton.get_buffer(name)
        return self.tensors.read(name)
