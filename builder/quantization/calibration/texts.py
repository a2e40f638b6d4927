"""Token ids to calibrate on, with what else a graph takes for each token."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor


@dataclass(frozen=True)
class Texts:
    ids: Tensor  # [texts, length]
    # By the name of an input, what to add to a plain text's: [texts, length, its width].
    added: Mapping[str, Tensor] = field(default_factory=dict)
    image_features: Tensor | None = None  # the first row is for the tokens of text

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: slice | tuple[slice, slice]) -> "Texts":
        return self._mapped(lambda x: x[index])

    def split(self, size: int) -> list["Texts"]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    def joined_in_pairs(self) -> "Texts":
        return self._mapped(lambda x: x.reshape(len(x) // 2, -1, *x.shape[2:]))

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Texts":
        added = {name: change(x) for name, x in self.added.items()}
        return replace(self, ids=change(self.ids), added=added)
