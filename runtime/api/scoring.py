"""Scores documents against queries, with either kind of pooling model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aotpack.runtime.engine.pooling import normalized
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.named_prompts import Instruction, PromptName
from aotpack.runtime.inputs.pooling_chats import Content, Pair, is_content
from aotpack.runtime.inputs.prompts import is_list_like
from aotpack.runtime.package.manifest import ModelSpec
from aotpack.runtime.package.tasks import require_task
from aotpack.runtime.targets import Array


class Scoring:
    """A cross-encoder reads each pair. An embedder reads each text, and a score is a cosine."""

    def __init__(
        self, model: ModelSpec, queries: Any, documents: Any, query_field: str = "queries"
    ) -> None:
        require_task(model, "score")
        self._query_field = query_field
        queries, self.documents = _texts(queries, query_field), _texts(documents, "documents")
        if len(queries) not in (1, len(self.documents)):
            message = f"there are {len(queries)} queries and {len(self.documents)} documents"
            raise RequestError(f"{message}; give one query, or one for each document", query_field)
        self._by_cosine = model["pooling"]["task"] == "embed"
        self._prompts = list(model["pooling"].get("prompts", ()))
        self.inputs: Sequence[Content | Pair] = self.documents + queries
        if not self._by_cosine:
            self.inputs = [
                Pair(queries[index % len(queries)], document)
                for index, document in enumerate(self.documents)
            ]

    def naming(self, index: int) -> tuple[str, str]:
        if index >= len(self.documents):
            return f"query {index - len(self.documents)}", self._query_field
        return f"document {index}{'' if self._by_cosine else ' with its query'}", "documents"

    def prompt_names(self, asked: PromptName) -> list[PromptName]:
        """One for each of `inputs`. A name is for the queries, and an embedder's documents then
        get the prompt that sentence-transformers' `encode_document` gives them."""
        documents = len(self.documents) if self._by_cosine else 0
        of_documents = "document" if asked in self._prompts else asked
        if isinstance(asked, Instruction):
            of_documents = None
        return [of_documents] * documents + [asked] * (len(self.inputs) - documents)

    def scores(self, vectors: Array) -> Array:
        """One for each document, from one vector for each of `inputs`."""
        if not self._by_cosine:
            return vectors[:, 0]
        documents, queries = np.split(normalized(vectors), [len(self.documents)])
        cosines: Array = (documents * queries).sum(axis=1)
        return cosines


def _texts(given: Any, field: str) -> list[Content]:
    texts = list(given) if is_list_like(given) else [given]
    if not all(map(is_content, texts)):
        raise RequestError(
            f'{field} must be a text or a list of texts, or of {{"content": [parts]}}', field
        )
    return texts


def instruction_among(variables: object) -> Any:
    """vLLM's rerank templates read it as a variable, so its users may give it as one."""
    return variables.get("instruction") if isinstance(variables, Mapping) else None
