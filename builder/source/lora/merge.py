"""Merges an adapter into one of its base's tensors, with peft's own arithmetic."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from aotpack.builder.source.lora.adapter import Lora
from aotpack.builder.source.stored import Readers
from aotpack.builder.source.tensors import TensorStore

_ADAPTER = "default"


class AdaptedModel:
    """The model as peft has it, with none of the base's weights in memory."""

    def __init__(self, lora: Lora, model: PreTrainedModel, base: TensorStore) -> None:
        """`model` has its parameters on the meta device."""
        self.model = model
        self.base_modules = dict(model.named_modules())  # by the paths that they had before
        self._base = base
        self._names = list(model.state_dict())
        lora.load_onto(model)
        # Such as a resized embedding. Loading it changes whatever is tied to it too.
        self._saved = {
            base.original(name): parameter.data
            for path, module in self.base_modules.items()
            for name, parameter in module.named_parameters(path, recurse=False)
            if not parameter.is_meta
        }

    def unmerged(self, name: str) -> Tensor:
        """What the base's module of that name holds."""
        saved = self._saved.get(self._base.original(name))
        return self._base.read(name) if saved is None else saved.clone()

    def unmerged_readers(self) -> Readers:
        """Leaves out what the adapter replaces, which the base may lack or have in another size."""
        kept = (name for name in self._names if not self._layer_at(name.rpartition(".")[0])[1])
        return {name: partial(self.unmerged, name) for name in kept if self._has(name)}

    def merged_readers(self) -> Readers:
        readers: Readers = {}
        for name in self._names:
            path, _, attribute = name.rpartition(".")
            layer, is_replaced = self._layer_at(path)
            if is_replaced:
                readers[name] = layer.state_dict()[attribute].clone
            elif layer is not self.base_modules[path]:
                readers[name] = partial(self._merged, layer, path, attribute)
            elif self._has(name):
                readers[name] = partial(self.unmerged, name)
        return readers

    def _has(self, name: str) -> bool:
        return name in self._base or self._base.original(name) in self._saved

    def _layer_at(self, path: str) -> tuple[Any, bool]:
        """And whether it is the adapter's own copy, from modules_to_save."""
        from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

        layer: Any = self.model
        is_replaced = False
        for child in filter(None, path.split(".")):
            layer = _innermost(layer).get_submodule(child)
            if isinstance(layer, ModulesToSaveWrapper):
                layer, is_replaced = layer.modules_to_save[_ADAPTER], True
            elif isinstance(layer, TrainableTokensWrapper):
                layer = layer.token_adapter
        return layer, is_replaced

    @torch.no_grad()
    def _merged(self, layer: Any, path: str, attribute: str) -> Tensor:
        # peft merges in place, so it gets a copy, and the base's parameters stay out of that.
        stand_ins = {id(x): nn.Parameter(x.to("meta")) for x in _innermost(layer).parameters()}
        layer = copy.deepcopy(layer, stand_ins).float()
        base = _innermost(layer)
        for name, _ in list(base.named_parameters(recurse=False)):
            if name in (attribute, "weight", "bias"):
                values = self.unmerged(f"{path}.{name}").to(torch.float32, copy=True)
                setattr(base, name, nn.Parameter(values, requires_grad=False))
        # A stack of experts has an adapter around it for each of its parameters.
        while layer is not base:
            if getattr(layer, "parameter_name", attribute) == attribute:
                layer.merge()
            layer = layer.base_layer
        merged: Tensor = getattr(base, attribute).detach()
        return merged


def _innermost(layer: Any) -> Any:
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
