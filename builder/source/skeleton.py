"""Builds transformers' own model with no weights in it."""

import copy
import inspect
from typing import Any

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.source.files import CheckpointFiles
from aotpack.builder.source.json_files import read_json
from aotpack.builder.source.plain_copy import plain_copy
from aotpack.builder.source.quantized import Method, take_method
from aotpack.builder.source.task import Pooling
from aotpack.builder.source.text_half import has_tower, whole_model_classes
from aotpack.builder.source.vision import ADAPTERS, adapter_class

SUPPORTED = "Supported: the types that docs/models.md lists."

_LARGEST_BUFFER = 1 << 26  # elements, of one with three axes


def read_config(files: CheckpointFiles) -> tuple[PreTrainedConfig, Method | None]:
    """That of the model in floats, and the method that its weights are quantized with."""
    settings = read_json(files.folder / "config.json")
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        remote = " Its own code is never run." if "auto_map" in settings else ""
        raise UnsupportedModelError(f"unknown model_type {model_type!r}.{remote} {SUPPORTED}")
    if not isinstance(settings.get("architectures") or [], list):
        raise BuildError("architectures in config.json must be a list")
    with plain_copy(files.folder) as folder:
        try:
            config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False
            )
        except Exception as error:  # each config class validates in its own way
            raise BuildError(f"config.json is not valid for {model_type}: {error}") from None
    method = take_method(config)
    config = _as_loaded(config, transformers.CONFIG_MAPPING[model_type])
    config.name_or_path = files.name  # transformers picks some tokenizers by the hub id
    return config, method


def _as_loaded(config: PreTrainedConfig, stated: type[PreTrainedConfig]) -> PreTrainedConfig:
    """transformers' Auto classes may make another model than the model_type says."""
    named = config.architectures or []
    if type(config) is not stated:  # a Mistral with layer_types is a Ministral
        old, new = (cls.__name__.removesuffix("Config") for cls in (stated, type(config)))
        config.architectures = [name.replace(old, new) for name in named]
    text = config.get_text_config()
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # A model of text alone may keep the config of the vision model that it came from.
    if causal and named == [causal.__name__] and causal.config_class is type(text):
        text.architectures = named
        return text
    return config


def model_class(
    config: PreTrainedConfig, pooling: Pooling | None, language_model_only: bool = False
) -> type[PreTrainedModel]:
    kind = f"model_type {config.model_type!r}"
    if config.is_encoder_decoder:
        raise UnsupportedModelError(f"{kind} has both an encoder and a decoder. {SUPPORTED}")
    if hasattr(config, "vision_config") and not adapter_class(config) and not language_model_only:
        raise UnsupportedModelError(
            f"{kind} has a vision tower of an unknown family. --language-model-only builds its "
            f"text half. Supported with images: {', '.join(ADAPTERS)}."
        )
    classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    named = config.architectures or []
    if pooling and pooling.task == "embed":
        classes, named = transformers.MODEL_MAPPING, []
    elif pooling and not pooling.score_tokens:
        classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    elif adapter_class(config) or (language_model_only and has_tower(config)):
        classes = whole_model_classes(config)
    found = classes.get(type(config), None)
    if not isinstance(found, type) or (
        named and found.__name__.lower() not in map(str.lower, named)
    ):
        advice = "" if pooling else " `--convert embed` takes it without its head."
        if has_tower(config) and not adapter_class(config) and not language_model_only:
            advice = " --language-model-only builds its text half."
        raise UnsupportedModelError(
            f"{' or '.join(named) or 'this model'} ({kind}) does not generate, embed or classify "
            f"text.{advice} {SUPPORTED}"
        )
    return found


def model_options(cls: type[PreTrainedModel]) -> dict[str, Any]:
    """A bare encoder's pooler serves only classifiers, and many checkpoints leave it out."""
    has_pooler = "add_pooling_layer" in inspect.signature(cls.__init__).parameters
    return {"add_pooling_layer": False} if has_pooler else {}


class _StacksOnMeta(TorchFunctionMode):
    """A layer's stack of experts is made before it becomes a parameter, and may outgrow memory."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros):
            stack = func(*args, **(kwargs or {}) | {"device": "meta"})
            if stack.ndim == 3 and stack.numel() > _LARGEST_BUFFER:
                return stack
        return func(*args, **(kwargs or {}))


def make_skeleton(cls: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """Each parameter is one number, repeated. Buffers, such as rotary frequencies, are real."""
    model = make_on_meta(cls, config)
    for module in model.modules():
        empty_parameters(module)
    return model


def make_on_meta(cls: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """Only its parameters are on the meta device, and tied ones are still tied."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"))

    try:
        with (
            torch.nn.modules.module.register_module_parameter_registration_hook(to_meta),
            _StacksOnMeta(),
        ):
            model: PreTrainedModel = cls._from_config(
                copy.deepcopy(config),
                dtype=torch.float32,
                attn_implementation="eager",
                **model_options(cls),
            )
    except Exception as error:  # the model's own code, on sizes that nobody has checked
        raise BuildError(f"transformers cannot make a model of config.json: {error!r}") from None
    model.eval()
    return model


def empty_parameters(module: nn.Module) -> None:
    """Also unties them, so that each keeps its own name."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        stand_in = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
        setattr(module, name, nn.Parameter(stand_in, requires_grad=False))
