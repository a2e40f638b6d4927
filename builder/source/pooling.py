"""Tells whether a checkpoint generates, embeds or classifies, and how it pools its rows."""

from dataclasses import replace
from typing import Any, Literal

import transformers
from transformers import PreTrainedConfig

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.source import sentence_modules
from aotpack.builder.source.files import CheckpointFiles
from aotpack.builder.source.task import ChatForm, Pooling
from aotpack.runtime.errors import OptionError

Convert = Literal["embed"] | None

_SCORE_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}


def find_pooling(
    files: CheckpointFiles,
    config: PreTrainedConfig,
    convert: Convert,
    adapted_to_classify: bool,
    takes_images: bool = False,
) -> Pooling | None:
    """None for a model that generates text."""
    if convert not in ("embed", None):
        raise OptionError(f"--convert takes only embed, not {convert!r}")
    kind = sentence_modules.model_kind(files)
    if kind == "SentenceTransformer":
        if convert or not adapted_to_classify:
            return sentence_modules.read_embedder(files)
        kind = None
    named = config.architectures or []
    base: Any = transformers.MODEL_MAPPING.get(type(config), None)
    # Llama 4 has no bare form, and is listed with its head.
    is_bare = named == [getattr(base, "__name__", None)] and not base.can_generate()
    if convert or (not kind and is_bare):
        # Texts go the way of images, so that the two can be compared.
        chat = ChatForm({"add_generation_prompt": True}) if takes_images else None
        return Pooling("embed", "mean" if is_encoder(config) else "last", "normalize", chat=chat)
    if kind not in ("CrossEncoder", None):
        raise UnsupportedModelError(f"sentence-transformers' {kind} models are not supported")
    if not kind and not any(name.endswith("ForSequenceClassification") for name in named):
        return None
    method = getattr(config, "classifier_pooling", "cls") if is_encoder(config) else "last"
    classifier = Pooling("classify", method, "none")  # type: ignore[arg-type]
    saved_activation = None
    if kind:
        classifier, saved_activation = sentence_modules.read_cross_encoder(files, classifier)
    if classifier.score_tokens:
        config.num_labels = 1
        if (token := max(classifier.score_tokens)) >= config.get_text_config().vocab_size:
            raise BuildError(f"LogitScore names the token {token}, which the model does not have")
    return replace(classifier, activation=_score_activation(config, saved_activation))


def is_encoder(config: PreTrainedConfig) -> bool:
    """Whether each token sees the later ones too."""
    fills_masks = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return fills_masks and not getattr(config, "is_decoder", False)


def _score_activation(config: Any, saved: str | None) -> Any:
    """As sentence-transformers has it, where that saved one, and else as transformers' pipeline."""
    saved = (
        saved
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if saved:
        return sentence_modules.torch_activation(saved, _SCORE_ACTIVATIONS)
    if config.problem_type == "regression":
        return "none"
    is_binary = config.num_labels == 1 or config.problem_type == "multi_label_classification"
    return "sigmoid" if is_binary else "softmax"
