"""/v1/embeddings, /classify, /score and /v1/rerank, in vLLM's forms."""

import base64
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar, TypeVar

import numpy as np
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Send

from aotpack.runtime.api.scoring import Scoring
from aotpack.runtime.engine.pooling import Pooling, normalized
from aotpack.runtime.engine.request import Listener
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.pooling_prompts import Pair, numbered, pooling_prompts
from aotpack.runtime.server.handler import Handler, Json
from aotpack.runtime.server.protocol import as_batch
from aotpack.runtime.server.request_tracker import PoolingTracker
from aotpack.runtime.server.vllm.protocol import (
    EmbeddingRequest,
    InputRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from aotpack.runtime.server.vllm.tokenizer_mismatch import checked_prompts
from aotpack.runtime.targets import Array

MAX_INPUTS = 2048  # as OpenAI's
_INPUTS_AT_ONCE = 64

RequestBody = TypeVar("RequestBody", bound=PoolingRequest)
ScoringBody = TypeVar("ScoringBody", bound=ScoreRequest | RerankRequest)


class PoolingHandler(Handler[RequestBody]):
    prompt_field = "input"

    def naming(self, index: int) -> tuple[str, str]:
        return numbered(index)

    def prompt_names(self, count: int) -> list[str | None]:
        return [self.request.prompt_name] * count

    def dimensions(self) -> int | None:
        return None

    @abstractmethod
    def inputs(self) -> Sequence[Any]:
        """Texts, pairs or lists of token ids."""

    @abstractmethod
    def results(self, vectors: Array) -> Json:
        """The reply's own fields, from one vector for each input."""

    async def work(self, send: Send) -> Response:
        service = self.service
        inputs = await service.run_in_thread(self.inputs)
        with PoolingTracker(service.client, len(inputs), self.prompt_field) as tracker:
            poolings = await tracker.prepared(self._poolings(inputs, tracker.listener))
            tracker.start(poolings)
            await tracker.wait()
        body = await service.run_in_thread(self._render, poolings)
        return Response(body, media_type="application/json")

    def check_count(self, count: int) -> None:
        if count > (limit := max(MAX_INPUTS, self.service.client.capacity)):
            field = self.prompt_field
            raise RequestError(f"{field} has {count} items, and the limit is {limit}", field)

    async def _poolings(self, inputs: Sequence[Any], listener: Listener) -> list[Pooling]:
        """A few at a time, so that it stops when the client has gone."""
        made, poolings = self._each_pooling(inputs, listener), list[Pooling]()
        while len(poolings) < len(inputs):
            poolings += await self.service.run_in_thread(list, islice(made, _INPUTS_AT_ONCE))
        return poolings

    def _each_pooling(self, inputs: Sequence[Any], listener: Listener) -> Iterator[Pooling]:
        request, frontend = self.request, self.frontend
        for prompt in pooling_prompts(
            frontend.prompts,
            [self._bounded(each, index) for index, each in enumerate(inputs)],
            frontend.engine.max_model_len,
            request.truncate_prompt_tokens,
            request.add_special_tokens,
            self.naming,
            self.prompt_names(len(inputs)),
        ):
            yield from frontend.poolings(
                [request.with_scheduling(prompt)],
                listener,
                use_activation=request.use_activation,
                dimensions=self.dimensions(),
            )

    def _bounded(self, given: Any, index: int) -> Any:
        """A text that is far too long is never tokenized whole."""
        if isinstance(given, Pair):
            return Pair(*(self._bounded(text, index) for text in given))
        if isinstance(given, str) and self.request.truncate_prompt_tokens is not None:
            return given[: self.service.text_limits.max_characters]
        if isinstance(given, str):
            self.service.text_limits.check_plain(given, *self.naming(index))
        return given

    def _render(self, poolings: list[Pooling]) -> bytes:
        tokens = sum(len(pooling.token_ids) for pooling in poolings)
        usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        head = self.envelope(str(self.task), "list") | {"usage": usage}
        results = self.results(np.array([pooling.vector for pooling in poolings]))
        # Other threads get their turn in each call of this function.
        return to_json(head | results, fallback=lambda row: row.tolist())


class EmbeddingHandler(PoolingHandler[EmbeddingRequest]):
    task = "embed"

    def dimensions(self) -> int | None:
        return self.request.dimensions

    def inputs(self) -> Sequence[Any]:
        self.check_count(len(inputs := as_batch(self.request.input)))
        if self.request.add_special_tokens and not isinstance(inputs[0], str):
            return checked_prompts(self.frontend.prompts, inputs)
        return inputs

    def results(self, vectors: Array) -> Json:
        spec = self.frontend.model["pooling"]
        is_normalized = spec["activation"] == "normalize" and self.request.use_activation
        is_cut_since = "truncate_dim" in spec and not self.request.dimensions
        if self.request.normalize and (is_cut_since or not is_normalized):
            vectors = normalized(vectors)
        if self.request.encoding_format == "base64":
            embeddings = [base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f4")]
        else:
            embeddings = list(vectors)
        return {
            "data": [
                {"index": index, "object": "embedding", "embedding": embedding}
                for index, embedding in enumerate(embeddings)
            ]
        }


class ClassifyHandler(PoolingHandler[InputRequest]):
    task = "classify"

    def inputs(self) -> Sequence[Any]:
        self.check_count(len(inputs := as_batch(self.request.input)))
        return inputs

    def results(self, vectors: Array) -> Json:
        labels = self.frontend.model["pooling"]["labels"]
        return {
            "data": [
                {
                    "index": index,
                    "label": labels[row.argmax()] if labels else None,
                    "probs": row.tolist(),
                    "num_classes": len(row),
                }
                for index, row in enumerate(vectors)
            ]
        }


class ScoringHandler(PoolingHandler[ScoringBody]):
    task = "score"
    prompt_field = "documents"
    query_field: ClassVar[str]

    def naming(self, index: int) -> tuple[str, str]:
        return self._scoring.naming(index)

    def prompt_names(self, count: int) -> list[str | None]:
        return self._scoring.prompt_names(self.request.prompt_name)

    def inputs(self) -> Sequence[Any]:
        queries, documents = getattr(self.request, self.query_field), self.request.documents
        self._scoring = Scoring(self.frontend.model, queries, documents, self.query_field)
        if not self._scoring.documents:
            raise RequestError("documents is empty", "documents")
        self.check_count(len(self._scoring.documents))
        return self._scoring.inputs


class ScoreHandler(ScoringHandler[ScoreRequest]):
    query_field = "queries"

    def results(self, vectors: Array) -> Json:
        scores = enumerate(self._scoring.scores(vectors).tolist())
        return {"data": [{"index": i, "object": "score", "score": score} for i, score in scores]}


class RerankHandler(ScoringHandler[RerankRequest]):
    query_field = "query"

    def results(self, vectors: Array) -> Json:
        scores, documents = self._scoring.scores(vectors).tolist(), self._scoring.documents
        best = sorted(range(len(scores)), key=lambda i: -scores[i])[: self.request.top_n or None]
        return {
            "results": [
                {"index": i, "document": {"text": documents[i]}, "relevance_score": scores[i]}
                for i in best
            ]
        }
