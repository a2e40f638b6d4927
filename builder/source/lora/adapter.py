"""What an adapter changes in its base's config, and how peft puts it on a model."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from aotpack.builder.errors import BuildError
from aotpack.builder.source.files import ADAPTER_CONFIG, CONFIG, CheckpointFiles
from aotpack.builder.source.json_files import read_json
from aotpack.builder.source.lora.names import ModuleNames
from aotpack.builder.source.lora.settings import read_settings, refuse_rescaled_experts
from aotpack.builder.source.stored import readers_of

_CLASSES_BY_TASK = {
    "SEQ_CLS": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "FEATURE_EXTRACTION": transformers.MODEL_MAPPING,
}
_CLASSIFIERS = ("score.weight", ".classifier.weight", "classifier.out_proj.weight")


class Lora:
    def __init__(self, files: CheckpointFiles) -> None:
        assert files.adapter
        self.name, self._base_name = files.adapter.name, files.name
        self._settings = read_settings(files.adapter.folder / ADAPTER_CONFIG)
        self._stored = readers_of([files.adapter_weight_file()])
        self._shapes = {key: read().shape for key, read in self._stored.items()}
        refuse_rescaled_experts(self._settings, self._stored)
        self.classifies = self._settings.get("task_type") == "SEQ_CLS"
        self._trained_config = files.adapter.folder / CONFIG

    def set_task(self, config: PreTrainedConfig) -> None:
        """A base that was saved to generate, or to fill masks, may be adapted to another task."""
        classes: Any = _CLASSES_BY_TASK.get(str(self._settings.get("task_type")), {})
        if found := classes.get(type(config), None):
            config.architectures = [found.__name__]
        labels = [shape[0] for key, shape in self._shapes.items() if key.endswith(_CLASSIFIERS)]
        if labels and labels[0] != config.num_labels:
            config.num_labels = labels[0]
        trained = read_json(self._trained_config) if self.classifies else {}
        if problem := trained.get("problem_type"):
            config.problem_type = problem
        if isinstance(names := trained.get("id2label"), dict) and len(names) == config.num_labels:
            config.id2label = {i: str(names.get(str(i), f"LABEL_{i}")) for i in range(len(names))}

    def set_vocab_size(self, config: PreTrainedConfig, model: PreTrainedModel) -> None:
        """peft saves the whole embedding, if training resized it."""
        embedding = model.get_input_embeddings()
        name = next(path for path, x in model.named_modules() if x is embedding).rpartition(".")[2]
        wrappers = ("", ".base_layer", ".token_adapter.base_layer")
        ends = tuple(f".{name}{wrapper}.weight" for wrapper in wrappers)
        if sizes := [shape[0] for key, shape in self._shapes.items() if key.endswith(ends)]:
            config.get_text_config().vocab_size = sizes[0]

    def load_onto(self, model: PreTrainedModel) -> None:
        """Replaces the model's layers with peft's unmerged ones.

        Parameters on the meta device stay there, unless the adapter's file has them.
        """
        import peft
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import AuxiliaryTrainingWrapper

        names, on_meta = ModuleNames(model, self._stored), model.device.type == "meta"
        tensors = {current: self._stored[key]() for key, current in names.keys.items()}
        # Of the tasks, only this one changes the model: peft saves its head.
        task = "SEQ_CLS" if self.classifies and model.base_model is not model else None
        self._refuse_new_biases(tensors, model)
        with self._explained():
            settings = names.in_settings(self._settings | {"task_type": task})
            config = peft.LoraConfig(**settings, inference_mode=True)
            adapted = peft.get_peft_model(model, config, low_cpu_mem_usage=on_meta)
            for layer in adapted.modules():
                if isinstance(layer, BaseTunerLayer):  # it would move its tensors to meta
                    layer._move_adapter_to_device_of_base_layer = lambda *_, **__: None  # type: ignore[method-assign]
            result: Any = peft.set_peft_model_state_dict(
                adapted, tensors, low_cpu_mem_usage=on_meta
            )
        model.eval()
        # peft has found what these need, and saves some of it under a second name too.
        wrappers = tuple(
            f"{path}."
            for path, x in adapted.named_modules()
            if isinstance(x, AuxiliaryTrainingWrapper)
        )
        if spare := [key for key in result.unexpected_keys if not key.startswith(wrappers)]:
            raise self._mismatch(f"the model has no place for {_plain(spare[0])}")
        if missing := [key for key in result.missing_keys if ".lora_" in key]:
            raise self._mismatch(f"it lacks {_plain(missing[0])}")

    def _refuse_new_biases(self, keys: Iterable[str], model: PreTrainedModel) -> None:
        held = model.state_dict()
        for key in keys:
            path, has_bias, _ = _plain(key).partition(".lora_B.bias")
            if has_bias and f"{path}.bias" not in held:
                raise self._mismatch(f"it sets lora_bias, and {path} has no bias to merge it into")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # they are advice on training
                yield
        except KeyError as error:
            raise self._mismatch(f"it lacks {_plain(error.args[0])}") from None
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            lines = [line.strip() for line in str(error).splitlines()] or [type(error).__name__]
            first = next((line for line in lines if line.startswith("size mismatch")), lines[0])
            raise self._mismatch(_plain(first).rstrip(".")) from None

    def _mismatch(self, reason: str) -> BuildError:
        return BuildError(f"the adapter {self.name} does not fit {self._base_name}: {reason}")


def _plain(text: object) -> str:
    return str(text).replace("base_model.model.", "").replace(".default", "")
