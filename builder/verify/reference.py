"""Runs unmodified transformers in float32."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from aotpack.builder.errors import VerificationError
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.plain_copy import plain_copy
from aotpack.builder.source.skeleton import make_skeleton, model_options
from aotpack.runtime.host import usable_memory

# Takes a parameter's name and values, and gives the values to use.
Rounding = Callable[[str, Tensor], Tensor]

_SHARE_OF_MEMORY = 0.5


class Reference(ABC):
    model: Any

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.description = "transformers, float32"
        if checkpoint.quantization:
            self.description += ", on the weights as aotpack dequantized them"

    @abstractmethod
    def round_weights(self, rounding: Rounding) -> None: ...

    def logits(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Of one text: a row for each token, or a classifier's scores."""
        return _first(self.model, inputs, "logits")

    def hidden_rows(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return _first(self.model.base_model, inputs, "last_hidden_state")

    def image_features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Of one image: its embeddings, and beside them any for the decoder's first layers."""
        with _running():
            output = self.model.base_model.get_image_features(**inputs, return_dict=True)
        outputs = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.cat([by_image[0] for by_image in outputs], dim=1)


class WholeReference(Reference):
    def __init__(self, checkpoint: Checkpoint, unmerged: bool = False) -> None:
        super().__init__(checkpoint)
        load: Callable[..., Any] = partial(
            checkpoint.model_class.from_pretrained,
            config=checkpoint.config,
            dtype=torch.float32,
            attn_implementation="eager",  # the others leave out soft capping
            generation_config=GenerationConfig(),  # logits need none, and it may be invalid
            **model_options(checkpoint.model_class),
        )
        if not checkpoint.lora and not checkpoint.quantization:
            # transformers reads the files itself, which checks the builder's reading of them too.
            with plain_copy(checkpoint.files.folder) as folder:
                self.model = load(folder, weights_only=True)
            return
        store = checkpoint.tensors
        read = checkpoint.adapted_model().unmerged_readers() if unmerged else store.readers()
        self.model = load(None, state_dict={name: _widened(read[name]()) for name in read})
        if unmerged:
            assert checkpoint.lora
            checkpoint.lora.load_onto(self.model)

    def round_weights(self, rounding: Rounding) -> None:
        # A tied parameter comes up under each of its names, and is rounded under its stored one.
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            parameter.data = rounding(name, parameter.data)


class LayerwiseReference(Reference):
    """Holds a layer's weights only while that layer runs."""

    def __init__(self, checkpoint: Checkpoint, unmerged: bool = False) -> None:
        super().__init__(checkpoint)
        self.description += ", a layer at a time"
        self._original = checkpoint.tensors.original
        self._rounding: Rounding = lambda name, values: values
        if unmerged:
            adapted = checkpoint.adapted_model()
            self.model, modules = adapted.model.float(), adapted.base_modules
            self._read_tensor = adapted.unmerged
        else:
            self.model = make_skeleton(checkpoint.model_class, checkpoint.config)
            modules, self._read_tensor = dict(self.model.named_modules()), checkpoint.tensors.read
        # What each running module has read, the innermost first.
        self._held: ChainMap[str, nn.Parameter] = ChainMap()
        for path, module in modules.items():
            for name, buffer in module.named_buffers(path, recurse=False):
                if name in checkpoint.tensors:
                    buffer.copy_(checkpoint.tensors.read(name))
            module._parameters = _ReadOnUse(module._parameters, partial(self._read, path))
        for module in self.model.modules():
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave, always_call=True)

    def round_weights(self, rounding: Rounding) -> None:
        self._rounding = rounding

    def _enter(self, *_: Any) -> None:
        self._held = self._held.new_child()

    def _leave(self, *_: Any) -> None:
        self._held = self._held.parents

    def _read(self, path: str, attribute: str) -> nn.Parameter:
        name = f"{path}.{attribute}".removeprefix(".")
        if name in self._held:
            return self._held[name]
        values = self._rounding(self._original(name), self._read_tensor(name).float())
        parameter = nn.Parameter(values, requires_grad=False)
        if len(self._held.maps) > 1:  # otherwise no module runs, and nothing would drop it
            self._held[name] = parameter
        return parameter


class _ReadOnUse(dict[str, Any]):
    """A module's parameters, each read when it is asked for by name. Reading them when the module
    is called would not do: some layers use a child's weights without calling it."""

    def __init__(self, stand_ins: Mapping[str, Any], read: Callable[[str], Tensor]) -> None:
        super().__init__(stand_ins)
        self._read = read

    def __getitem__(self, name: str) -> Tensor | None:
        return None if super().__getitem__(name) is None else self._read(name)

    def __setitem__(self, name: str, parameter: Tensor) -> None:
        """peft takes a parameter out and puts it back, which must not keep it in memory."""
        super().__setitem__(name, nn.Parameter(parameter.to("meta")))


def load_reference(checkpoint: Checkpoint, unmerged: bool = False) -> Reference:
    """With `unmerged`, peft runs the checkpoint's adapter beside the base's weights."""
    size = sum(parameter.numel() for parameter in checkpoint.skeleton.parameters()) * 4
    fits = size <= usable_memory() * _SHARE_OF_MEMORY
    return (WholeReference if fits else LayerwiseReference)(checkpoint, unmerged)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _first(model: Any, inputs: Mapping[str, Tensor], output: str) -> Tensor:
    with _running():
        result: Tensor = model(**inputs, use_cache=False, return_dict=True)[output][0]
    return result


@contextmanager
def _running() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except (RuntimeError, IndexError, ValueError) as error:  # sizes that disagree, or no memory
        reason = str(error).strip().partition("\n")[0]
        raise VerificationError(f"transformers cannot run the checkpoint: {reason}") from error
