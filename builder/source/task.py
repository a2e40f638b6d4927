"""What a model that does not generate makes of a text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from aotpack.builder.weights import Weight


class Dense(NamedTuple):
    """One of sentence-transformers' layers after pooling."""

    weight: Weight
    bias: Weight | None
    activation: str | None  # a key of ops.ACTIVATIONS


class ChatForm(NamedTuple):
    """How each text passes through a chat template."""

    variables: Mapping[str, Any]
    template: str | None = None  # its name, if it is not the default one
    takes_parts: bool | None = None  # by default, if the model has a tower


@dataclass(frozen=True)
class Pooling:
    """The first three are as in the manifest's `PoolingSpec`."""

    task: Literal["embed", "classify"]
    method: Literal["cls", "last", "mean", "mean_sqrt_length", "weighted_mean", "max"]
    activation: Literal["none", "normalize", "sigmoid", "softmax"]
    dense_layers: tuple[Dense, ...] = ()
    max_length: int | None = None  # in place of the tokenizer's
    lower_case: bool = False
    chat: ChatForm | None = None
    # Of a model that generates: its score is the first one's logit, less any second one's.
    score_tokens: tuple[int, ...] = ()
    # The rest are sentence-transformers' settings of the same names.
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    include_prompt: bool = True
    truncate_dim: int | None = None

    @property
    def default_prompt(self) -> str:
        name = self.default_prompt_name
        return "" if name is None else self.prompts[name]
