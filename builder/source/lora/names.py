"""An adapter names modules as the transformers that trained it did, and some have moved since."""

import re
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from aotpack.builder.source.tensors import is_of_a_head

_PREFIX = "base_model.model."
_PEFT_SUFFIX = re.compile(r"\.(lora_|base_layer|token_adapter|modules_to_save).*")
_LISTS = ("target_modules", "exclude_modules", "modules_to_save", "target_parameters")
_PATTERNS = {"rank_pattern": "r", "alpha_pattern": "lora_alpha"}  # and where each has its default


class ModuleNames:
    def __init__(self, model: PreTrainedModel, stored_keys: Iterable[str]) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._modules = dict(model.named_modules())
        self._known = {*self._modules, *model.state_dict()}
        # An embedder is the bare model, whatever head the adapter was trained with.
        self._under_head = f"{model.base_model_prefix}." if model.base_model is model else ""
        current = {key: self._current(key.removeprefix(_PREFIX)) for key in stored_keys}
        self.keys = {key: _PREFIX + x for key, x in current.items() if not is_of_a_head(x, model)}
        self._adapted = {_path(key): _path(x) for key, x in self.keys.items() if ".lora_" in key}

    def in_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        current = dict(settings)
        for setting, value in settings.items():
            if setting in _LISTS and isinstance(value, list):
                current[setting] = list(map(self._current, value))
            elif setting == "trainable_token_indices" and isinstance(value, dict):
                current[setting] = {self._current(name): x for name, x in value.items()}
        has_moved = any(old != new for old, new in self._adapted.items())
        return current | self._spelled_out(settings) if has_moved else current

    def _spelled_out(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A regular expression cannot be renamed, so this names what it matched in training."""
        from peft import LoraConfig
        from peft.tuners.tuners_utils import check_target_module_exists
        from peft.utils.other import get_pattern_key

        trained, names = LoraConfig(**settings), dict(self._adapted)
        changes: dict[str, Any] = {}
        has_expression = str in (type(trained.target_modules), type(trained.exclude_modules))
        if has_expression and trained.target_modules != "all-linear":
            targets = [x for old, x in names.items() if check_target_module_exists(trained, old)]
            changes = {"target_modules": targets, "exclude_modules": None}
        for old, new in self._adapted.items():  # a stack of experts goes by its parameter's name
            own = self._modules[new]._parameters if new in self._modules else ()
            names |= {f"{old}.{name}": f"{new}.{name}" for name in own}
        for setting, default in _PATTERNS.items():
            if patterns := getattr(trained, setting):
                changes[setting] = {
                    f"^{re.escape(new)}": patterns.get(
                        get_pattern_key(patterns, old), getattr(trained, default)
                    )
                    for old, new in names.items()
                }
        return changes

    def _current(self, name: str) -> str:
        name = name.removeprefix(self._under_head)
        names = (name, loading.apply_renamings(name, self._renamings))
        return next((x for x in names if _PEFT_SUFFIX.sub("", x) in self._known), name)


def _path(key: str) -> str:
    return _PEFT_SUFFIX.sub("", key.removeprefix(_PREFIX))
