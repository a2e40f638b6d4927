"""A checkpoint whose weights are never fetched or read."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

from aotpack.builder.errors import BuildError
from aotpack.builder.source.checkpoint import Checkpoint
from aotpack.builder.source.tensors import TensorStore
from aotpack.builder.source.tokenizer import has_tokenizer


class WeightlessCheckpoint(Checkpoint):
    @cached_property
    def tensors(self) -> TensorStore:
        raise BuildError("the config alone cannot tell: this model's graph depends on its weights")

    @cached_property
    def tokenizer(self) -> Any:
        """Capture asks only whether it gives token types, which most classifiers' do."""
        if has_tokenizer(self.files.folder):
            return self._load_tokenizer()
        return SimpleNamespace(model_input_names=["token_type_ids"])

    @cached_property
    def _ties(self) -> dict[str, str]:
        return dict(self.skeleton.get_expanded_tied_weights_keys(all_submodels=True))

    def _stored_name(self, parameter: str) -> str:
        """Takes the config's word for it, where a build compares the tensors."""
        return self._ties.get(parameter, parameter)
