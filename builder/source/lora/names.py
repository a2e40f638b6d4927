"""An adapter names modules as the transformers that trained it did, and some have moved since."""

import re
from typing import Any

from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

_PREFIX = "base_model.model."
_PEFT_SUFFIX = re.compile(r"\.(lora_|base_layer|token_adapter|modules_to_save).*")
_LISTS = ("target_modules", "exclude_modules", "modules_to_save")
_MAPS = ("rank_pattern", "alpha_pattern", "trainable_token_indices")


class ModuleNames:
    def __init__(self, model: PreTrainedModel) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._known = {*dict(model.named_modules()), *model.state_dict()}
        # An embedder is the bare model, whatever head the adapter was trained with.
        self._under_head = f"{model.base_model_prefix}." if model.base_model is model else ""

    def of_tensor(self, key: str) -> str:
        return _PREFIX + self._current(key.removeprefix(_PREFIX))

    def in_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        current = dict(settings)
        for setting, value in settings.items():
            if setting in _LISTS and isinstance(value, list):
                current[setting] = list(map(self._current, value))
            elif setting in _MAPS and isinstance(value, dict):
                current[setting] = {self._current(name): x for name, x in value.items()}
        return current

    def _current(self, name: str) -> str:
        name = name.removeprefix(self._under_head)
        names = (name, loading.apply_renamings(name, self._renamings))
        return next((x for x in names if _PEFT_SUFFIX.sub("", x) in self._known), name)
