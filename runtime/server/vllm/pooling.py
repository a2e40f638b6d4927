"""/v1/embeddings, /classify, /score and /v1/rerank, in vLLM's forms."""

import base64
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar, TypeVar

import numpy as np
from pydantic import BaseModel
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Send

from aotpack.runtime.api.scoring import Scoring, instruction_among
from aotpack.runtime.engine.pooling import Pooling, normalized
from aotpack.runtime.engine.request import Listener, Prompt
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.messages import Message
from aotpack.runtime.inputs.named_prompts import PromptName, asked_prompt
from aotpack.runtime.inputs.pooling_chats import Chat, ChatOptions, Pair, is_conversation
from aotpack.runtime.inputs.pooling_prompts import (
    blaming,
    chat_pooling_prompt,
    numbered,
    pooling_prompts,
    with_chats,
)
from aotpack.runtime.server.handler import Handler, Json
from aotpack.runtime.server.openai.chat_prompt import text_characters
from aotpack.runtime.server.protocol import as_batch
from aotpack.runtime.server.request_tracker import PoolingTracker
from aotpack.runtime.server.vllm.chat_poolings import ChatPoolingTracker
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
InputBody = TypeVar("InputBody", bound=InputRequest)
ScoringBody = TypeVar("ScoringBody", bound=ScoreRequest | RerankRequest)


class PoolingHandler(Handler[RequestBody]):
    prompt_field = "input"

    def naming(self, index: int) -> tuple[str, str]:
        return numbered(index)

    def prompt_names(self, asked: PromptName, count: int) -> list[PromptName]:
        return [asked] * count

    def inputs_field(self) -> str:
        return self.prompt_field

    def dimensions(self) -> int | None:
        return None

    @abstractmethod
    def inputs(self) -> Sequence[Any]:
        """Texts, contents, pairs, conversations or lists of token ids."""

    @abstractmethod
    def results(self, vectors: Array) -> Json:
        """The reply's own fields, from one vector for each input."""

    async def work(self, send: Send) -> Response:
        service = self.service
        inputs = await service.run_in_thread(self._with_chats)
        if any(isinstance(each, Chat) for each in inputs):
            with ChatPoolingTracker(service.client, len(inputs), self.inputs_field()) as in_turn:
                await in_turn.prepared(self._add_in_turn(inputs, in_turn))
                await in_turn.wait()
            poolings = in_turn.poolings
        else:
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

    def _with_chats(self) -> list[Any]:
        request, inputs = self.request, self.inputs()
        variables = dict(request.template_variables())
        instruction = instruction_among(variables) if self.task == "score" else None
        asked = asked_prompt(request.prompt_name, request.instruction or instruction)
        self._names = self.prompt_names(asked, len(inputs))
        options = ChatOptions(variables, request.mm_processor_kwargs, request.add_special_tokens)
        return with_chats(self.frontend.prompts, inputs, options, self.naming, self._names)

    async def _add_in_turn(self, inputs: Sequence[Any], tracker: ChatPoolingTracker) -> None:
        service, truncate_to = self.service, self.request.truncate_prompt_tokens
        processor, limit = self.frontend.prompts, self.frontend.engine.max_model_len
        for index, each in enumerate(inputs):
            if isinstance(each, Chat):
                chat = self._bounded(each, index)
                with blaming(index, self.naming, chat.is_as_given):
                    prompt = await tracker.prompt_of(service, chat, must_fit=truncate_to is None)
                prompt = await service.run_in_thread(
                    chat_pooling_prompt,
                    processor,
                    chat,
                    prompt,
                    limit,
                    truncate_to,
                    index,
                    self.naming,
                )
            else:
                (prompt,) = await service.run_in_thread(list, self._prompts([each], index))
            await tracker.add(self._pooling(prompt, tracker.listener))

    async def _poolings(self, inputs: Sequence[Any], listener: Listener) -> list[Pooling]:
        """A few at a time, so that it stops when the client has gone."""
        made = (self._pooling(prompt, listener) for prompt in self._prompts(inputs))
        poolings = list[Pooling]()
        while len(poolings) < len(inputs):
            poolings += await self.service.run_in_thread(list, islice(made, _INPUTS_AT_ONCE))
        return poolings

    def _prompts(self, inputs: Sequence[Any], first: int = 0) -> Iterator[Prompt]:
        """Of plain inputs, from that index on."""
        yield from pooling_prompts(
            self.frontend.prompts,
            [self._bounded(each, index) for index, each in enumerate(inputs, first)],
            self.frontend.engine.max_model_len,
            self.request.truncate_prompt_tokens,
            self.request.add_special_tokens is not False,
            lambda index: self.naming(first + index),
            self._names[first : first + len(inputs)],
        )

    def _pooling(self, prompt: Prompt, listener: Listener) -> Pooling:
        (pooling,) = self.frontend.poolings(
            [self.request.with_scheduling(prompt)],
            listener,
            use_activation=self.request.use_activation,
            dimensions=self.dimensions(),
        )
        return pooling

    def _bounded(self, given: Any, index: int) -> Any:
        """A text that is far too long is never tokenized whole."""
        if isinstance(given, Chat) and self.request.truncate_prompt_tokens is not None:
            # The limit also covers the keys, and what is left of the texts that come too late.
            rest = text_characters(_with_texts_cut(given.messages, 0), given.variables)
            room = self.service.text_limits.max_characters - rest
            return replace(given, messages=_with_texts_cut(given.messages, room))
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
        head = self.envelope(self.task or "pool", "list") | {"usage": usage}
        results = self.results(np.array([pooling.vector for pooling in poolings]))
        # Other threads get their turn in each call of this function.
        return to_json(head | results, fallback=lambda row: row.tolist())


class InputHandler(PoolingHandler[InputBody]):
    def inputs_field(self) -> str:
        return "messages" if self.request.messages else self.prompt_field

    def naming(self, index: int) -> tuple[str, str]:
        return (f"conversation {index}", "messages") if self.request.messages else numbered(index)

    def inputs(self) -> Sequence[Any]:
        request = self.request
        if (request.input is None) == (request.messages is None):
            raise RequestError("give either input or messages", "input")
        given = _as_json(request.messages if request.input is None else request.input)
        is_one = isinstance(given, dict) or is_conversation(given)
        self.check_count(len(inputs := [given] if is_one else as_batch(given)))
        return inputs


class EmbeddingHandler(InputHandler[EmbeddingRequest]):
    task = "embed"

    def dimensions(self) -> int | None:
        return self.request.dimensions

    def inputs(self) -> Sequence[Any]:
        inputs = super().inputs()
        are_ids = isinstance(inputs[0], list) and not is_conversation(inputs[0])
        if are_ids and self.request.add_special_tokens is not False:
            return checked_prompts(self.frontend.prompts, inputs)
        return inputs

    def results(self, vectors: Array) -> Json:
        spec = self.frontend.model["pooling"]
        is_normalized = spec["activation"] == "normalize" and self.request.use_activation
        is_cut_since = "truncate_dim" in spec and not self.request.dimensions
        if self.request.normalize and (is_cut_since or not is_normalized):
            vectors = normalized(vectors)
        embeddings = encoded_vectors(vectors, self.request.encoding_format)
        return {
            "data": [
                {"index": index, "object": "embedding", "embedding": embedding}
                for index, embedding in enumerate(embeddings)
            ]
        }


class ClassifyHandler(InputHandler[InputRequest]):
    task = "classify"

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

    def prompt_names(self, asked: PromptName, count: int) -> list[PromptName]:
        return self._scoring.prompt_names(asked)

    def inputs(self) -> Sequence[Any]:
        queries, documents = getattr(self.request, self.query_field), self.request.documents
        self._scoring = Scoring(
            self.frontend.model, _as_json(queries), _as_json(documents), self.query_field
        )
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
                {"index": i, "document": _shown(documents[i]), "relevance_score": scores[i]}
                for i in best
            ]
        }


def encoded_vectors(vectors: Array, encoding_format: str) -> list[Any]:
    if encoding_format == "base64":
        return [base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f4")]
    return list(vectors)


def _as_json(given: Any) -> Any:
    if isinstance(given, list) and given and not isinstance(given[0], int):
        return list(map(_as_json, given))
    return given.model_dump(exclude_none=True) if isinstance(given, BaseModel) else given


def _with_texts_cut(messages: Sequence[Message], room: int) -> list[Message]:
    """`room` is spent from the front, as the tokens are cut. No text becomes empty."""

    def cut(text: str) -> str:
        nonlocal room
        room -= len(text := text[: max(room, 1)])
        return text

    def cut_content(content: Any) -> Any:
        if isinstance(content, str):
            return cut(content)
        return [
            part | {"text": cut(part["text"])} if isinstance(part.get("text"), str) else part
            for part in content or ()
        ]

    return [{**message, "content": cut_content(message.get("content"))} for message in messages]


def _shown(document: Any) -> Json:
    return {"text": document} if isinstance(document, str) else {"multi_modal": document["content"]}
