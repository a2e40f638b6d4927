"""Reads what sentence-transformers saves beside a model, in its old form and its current one."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any, TypeVar

from torch import Tensor

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.source.files import CheckpointFiles
from aotpack.builder.source.json_files import read_json
from aotpack.builder.source.stored import readers_of
from aotpack.builder.source.task import ChatForm, Dense, Pooling
from aotpack.builder.weights import Weight

Kind = TypeVar("Kind")

_MODULES = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
# Each mode's name there, its old flag, and its name here.
_MODES = (
    ("cls", "cls_token", "cls"),
    ("lasttoken", "lasttoken", "last"),
    ("mean", "mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt_length"),
    ("weightedmean", "weightedmean_tokens", "weighted_mean"),
    ("max", "max_tokens", "max"),
)
_DENSE_ACTIVATIONS = {
    "Identity": None,
    **{name: name.lower() for name in ("Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")},
}
# The Transformer module's settings that change its tokens or its model.
_OVERRIDES = (
    *("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs"),
    *("tokenizer_name_or_path", "query_length", "document_length", "query_expansion"),
    *("model_args", "model_kwargs"),
)
_HARMLESS_OVERRIDES = {
    *("trust_remote_code", "padding_side", "use_cache"),
    *("dtype", "torch_dtype", "attn_implementation", "device_map", "add_pooling_layer"),
}
# Beside the template's variables, these may stand in processing_kwargs' chat_template.
_TOKENIZER_OPTIONS = {"padding", "truncation", "max_length", "return_tensors", "restore_suffix"}
# sentence-transformers knows these names in every embedder, saved or not.
_EMBEDDER_PROMPTS = {"query": "", "document": ""}
_SUPPORTED = (
    "Supported: a Transformer, then one kind of Pooling, any Dense modules, and perhaps Normalize."
)


def model_kind(files: CheckpointFiles) -> str | None:
    """The class that saved the checkpoint, if sentence-transformers did."""
    if not (files.folder / _MODULES).is_file():
        return None
    return str(read_json(files.folder / _MODEL_SETTINGS).get("model_type", "SentenceTransformer"))


def similarity(files: CheckpointFiles) -> str:
    """How sentence-transformers compares two of this model's embeddings."""
    return str(read_json(files.folder / _MODEL_SETTINGS).get("similarity_fn_name") or "cosine")


def read_embedder(files: CheckpointFiles) -> Pooling:
    modules = _modules_after_transformer(files)
    normalizes = bool(modules) and modules[-1][0] == "Normalize"
    if normalizes:
        _module_settings(files, modules.pop()[1])
    if not modules:
        raise _unsupported("models with no Pooling module")
    for place, (name, _) in enumerate(modules):
        if name != ("Dense" if place else "Pooling"):
            raise _unsupported(f"{name} modules in that place")
    settings = _module_settings(files, modules[0][1])
    embedder = Pooling(
        "embed",
        _method(settings),
        "normalize" if normalizes else "none",
        tuple(_dense(files, folder) for _, folder in modules[1:]),
        prompts=_EMBEDDER_PROMPTS,
        include_prompt=bool(settings.get("include_prompt", True)),
        truncate_dim=_size(read_json(files.folder / _MODEL_SETTINGS), "truncate_dim"),
    )
    return _with_text_settings(files, _with_prompts(files, embedder), "last_hidden_state")


def read_cross_encoder(files: CheckpointFiles, classifier: Pooling) -> tuple[Pooling, str | None]:
    """Also gives the class of its activation, if it names one."""
    modules = _modules_after_transformer(files)
    if modules and modules[0][0] == "LogitScore":
        tokens = _score_tokens(files, modules.pop(0)[1])
        classifier = replace(classifier, method="last", score_tokens=tokens)
    if modules:
        raise _unsupported(f"{modules[0][0]} modules in a cross-encoder")
    activation = read_json(files.folder / _MODEL_SETTINGS).get("activation_fn")
    return _with_text_settings(files, _with_prompts(files, classifier), "logits"), activation


def torch_activation(class_path: object, known: Mapping[str, Kind]) -> Kind:
    module, _, name = str(class_path).rpartition(".")
    if not module.startswith("torch.") or name not in known:
        raise _unsupported(f"activations of the class {class_path}")
    return known[name]


def _modules_after_transformer(files: CheckpointFiles) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    try:
        listed = [
            (str(module["type"]), str(module["path"]))
            for module in read_json(files.folder / _MODULES, list)
        ]
    except (KeyError, TypeError):
        raise BuildError(f"{_MODULES} must give each module's type and path") from None
    modules = []
    for class_path, folder in listed:
        if not class_path.startswith("sentence_transformers."):
            raise _unsupported(f"modules with code of their own ({class_path})")
        if PurePosixPath(folder).name != folder or folder == "..":
            raise BuildError(f"{_MODULES} names {folder!r}, which is not a folder beside it")
        modules.append((class_path.rpartition(".")[2], folder))
    if modules[:1] != [("Transformer", "")]:
        raise _unsupported("models that do not begin with the Transformer in their top folder")
    return [module for module in modules[1:] if module[0] != "Dropout"]


def _score_tokens(files: CheckpointFiles, folder: str) -> tuple[int, ...]:
    settings = read_json(files.folder / folder / "config.json")
    if (taken := settings.get("module_input_name", "causal_logits")) != "causal_logits":
        raise _unsupported(f"modules that work on {taken} ({folder})")
    true, false = settings.get("true_token_id"), settings.get("false_token_id")
    tokens: Any = (true,) if false is None else (true, false)
    if not all(type(token) is int and token >= 0 for token in tokens):
        raise BuildError(f"{folder}/config.json must give true_token_id, and any false_token_id")
    return tuple(tokens)


def _module_settings(files: CheckpointFiles, folder: str) -> dict[str, Any]:
    settings = read_json(files.folder / folder / "config.json") if folder else {}
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key) not in ("sentence_embedding", None):
            raise _unsupported(f"modules that work on {settings[key]} ({folder})")
    return settings


def _method(settings: Mapping[str, Any]) -> Any:
    if not settings:
        raise BuildError("the config.json of the Pooling module is missing")
    flagged = [mode for mode, flag, _ in _MODES if settings.get(f"pooling_mode_{flag}")]
    modes = settings.get("pooling_mode") or flagged or "mean"
    for mode, _, method in _MODES:
        if modes in (mode, [mode]):
            return method
    raise _unsupported(f"models with the pooling_mode {modes}")


def _dense(files: CheckpointFiles, folder: str) -> Dense:
    settings = _module_settings(files, folder)
    if settings.get("use_residual"):
        raise _unsupported(f"Dense modules with use_residual ({folder})")
    outputs, inputs = settings.get("out_features"), settings.get("in_features")
    if not isinstance(outputs, int) or not isinstance(inputs, int):
        raise BuildError(f"{folder}/config.json must give in_features and out_features")

    def weight(key: str, *shape: int) -> Weight:
        return Weight(f"{folder}.{key}", shape, partial(_read, files, folder, key, shape))

    activation = settings.get("activation_function", "torch.nn.Tanh")
    return Dense(
        weight("linear.weight", outputs, inputs),
        weight("linear.bias", outputs) if settings.get("bias", True) else None,
        torch_activation(activation, _DENSE_ACTIVATIONS),
    )


def _read(files: CheckpointFiles, folder: str, key: str, shape: tuple[int, ...]) -> Tensor:
    if not (read := readers_of([files.module_weight_file(folder)]).get(key)):
        raise BuildError(f"the weights of {folder} lack the tensor {key}")
    tensor = read()
    if tensor.shape != shape:
        raise BuildError(
            f"the tensor {key} of {folder} has shape {list(tensor.shape)}, and its config.json "
            f"implies {list(shape)}"
        )
    return tensor


def _with_prompts(files: CheckpointFiles, pooling: Pooling) -> Pooling:
    model = read_json(files.folder / _MODEL_SETTINGS)
    saved, default = model.get("prompts") or {}, model.get("default_prompt_name")
    if not isinstance(saved, dict) or not all(isinstance(p, str | None) for p in saved.values()):
        raise BuildError(f"prompts in {_MODEL_SETTINGS} must give a text for each name")
    prompts = {**pooling.prompts, **{name: text or "" for name, text in saved.items()}}
    if default not in (None, *prompts):
        raise BuildError(
            f"default_prompt_name in {_MODEL_SETTINGS} is {default!r}, and its prompts are: "
            f"{', '.join(prompts) or 'none'}"
        )
    return replace(pooling, prompts=prompts, default_prompt_name=default)


def _with_text_settings(files: CheckpointFiles, pooling: Pooling, output: str) -> Pooling:
    """`output` is what the Transformer module must take from its model."""
    # Early releases named this file after the family.
    found = sorted(files.folder.glob("sentence_*_config.json"))
    settings = read_json(found[0]) if found else {}
    for key in _OVERRIDES:
        value = settings.get(key)
        if value.keys() - _HARMLESS_OVERRIDES if isinstance(value, dict) else value:
            raise _unsupported(f"Transformer modules with {key}")
    chat = _chat_form(settings, output)
    return replace(
        pooling,
        max_length=_size(settings, "max_seq_length"),
        lower_case=bool(settings.get("do_lower_case")),
        chat=chat,
        include_prompt=pooling.include_prompt or bool(chat),  # a system message is always pooled
    )


def _chat_form(settings: Mapping[str, Any], output: str) -> ChatForm | None:
    """A model that knows messages gets every input as one."""
    usual = {"method": "forward", "method_output_name": output}
    modalities = settings.get("modality_config", {"text": usual})
    if not isinstance(modalities, dict) or not (
        "message" in modalities or [*modalities] == ["text"]
    ):
        raise _unsupported(f"Transformer modules with the modality_config {modalities}")
    for entry in modalities.values():
        if not isinstance(entry, dict) or not usual.items() <= entry.items():
            raise _unsupported(f"Transformer modules with the modality_config {modalities}")
    processing = settings.get("processing_kwargs") or {}
    known = _HARMLESS_OVERRIDES | ({"chat_template"} if "message" in modalities else set())
    if not isinstance(processing, dict) or processing.keys() - known:
        raise _unsupported("Transformer modules with processing_kwargs")
    if "message" not in modalities:
        return None
    variables = dict(processing.get("chat_template") or {})
    if refused := sorted(variables.keys() & _TOKENIZER_OPTIONS):
        raise _unsupported(f"Transformer modules with {refused[0]} in processing_kwargs")
    template = variables.pop("chat_template", None)
    takes_parts = {"structured": True, "flat": False}.get(modalities["message"].get("format"))
    return ChatForm(variables, template and str(template), takes_parts)


def _size(settings: Mapping[str, Any], key: str) -> int | None:
    size = settings.get(key)
    if size is not None and (type(size) is not int or size < 1):
        raise BuildError(f"{key} must be a positive whole number, not {size!r}")
    return size


def _unsupported(things: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"sentence-transformers' {things} are not supported. {_SUPPORTED}")
