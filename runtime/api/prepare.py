"""Turns the arguments of the Python API into requests, and their events into results."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Generic, TypedDict, TypeVar, Unpack, cast

import numpy as np

from aotpack.runtime.api.frontend import Frontend
from aotpack.runtime.api.scoring import Scoring, instruction_among
from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.request import Listener, Prompt, Request
from aotpack.runtime.errors import AotpackError, RequestError
from aotpack.runtime.inputs.messages import Message
from aotpack.runtime.inputs.named_prompts import PromptName, asked_prompt
from aotpack.runtime.inputs.pooling_chats import ChatOptions, Content, is_conversation
from aotpack.runtime.inputs.pooling_prompts import Naming, numbered, pooling_prompts, with_chats
from aotpack.runtime.inputs.prompts import is_list_like
from aotpack.runtime.outputs.results import CompletionOutput, RequestOutput
from aotpack.runtime.package.tasks import Task, require_task
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.targets import Array

TextOrIds = str | Sequence[int]
Prompts = TextOrIds | Sequence[TextOrIds]
Conversations = Sequence[Message] | Sequence[Sequence[Message]]
PoolingInputs = (
    Prompts | Content | Sequence[Message] | Sequence[TextOrIds | Content | Sequence[Message]]
)
Contents = Content | Sequence[Content]
Params = SamplingParams | Sequence[SamplingParams] | None

Result = TypeVar("Result")


class SchedulingKeywords(TypedDict, total=False):
    priority: int | Sequence[int]
    cache_salt: str


class ChatKeywords(SchedulingKeywords, total=False):
    chat_template_kwargs: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None


class ToolKeywords(ChatKeywords, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool


class PoolingKeywords(ChatKeywords, total=False):
    truncate_prompt_tokens: int | None
    use_activation: bool
    prompt_name: str | None
    instruction: str | None
    add_special_tokens: bool | None


class EmbeddingKeywords(PoolingKeywords, total=False):
    dimensions: int | None


class OutputCollector:
    """A listener that wakes its caller once: when all requests have ended, or one has failed."""

    def __init__(self) -> None:
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()  # so that a caller cannot cancel it
        self.expected = 0
        self.events: list[Any] = []

    def __call__(self, event: Any) -> None:
        if not isinstance(event, AotpackError):
            self.events.append(event)
            if len(self.events) == self.expected:
                self.ended.set_result(None)
        elif not self.ended.done():
            self.ended.set_exception(event)


@dataclass(frozen=True)
class Call(Generic[Result]):
    """Requests to submit, and how to combine their outputs."""

    requests: Sequence[Request]
    collector: OutputCollector
    combine: Callable[[list[Any]], Result]

    def __post_init__(self) -> None:
        self.collector.expected = len(self.requests)
        if not self.requests:
            self.collector.ended.set_result(None)

    def result(self) -> Result:
        self.collector.ended.result()  # it waits, or raises the first failure
        # Breaks a reference cycle, which would otherwise wait for the garbage collector.
        events, self.collector.events = self.collector.events, []
        return self.combine(events)


def generate(
    frontend: Frontend, prompts: Prompts, params: Params, **scheduling: Unpack[SchedulingKeywords]
) -> Call[list[RequestOutput]]:
    require_task(frontend.model, "generate")
    made = [frontend.prompts.from_text(prompt) for prompt in _as_batch(prompts)]
    each = _per_prompt(SamplingParams() if params is None else params, len(made), "params")
    collector = OutputCollector()
    groups = [
        frontend.generations(prompt, own, collector, stream=False)
        for prompt, own in zip(_with_scheduling(made, **scheduling), each, strict=True)
    ]
    return _completed(groups, collector, lambda _, output: output)


def chat(
    frontend: Frontend, messages: Conversations, params: Params, **keywords: Unpack[ToolKeywords]
) -> Call[list[RequestOutput]]:
    from aotpack.runtime.api.chat import Chat  # a stream, which parses nothing, starts sooner

    require_task(frontend.model, "generate")
    is_batch = isinstance(messages, list) and messages and isinstance(messages[0], list)
    batch = cast(Sequence[Sequence[Message]], messages if is_batch else [messages])
    own: dict[str, Any] = dict(keywords)
    scheduling = {name: own.pop(name) for name in SchedulingKeywords.__annotations__ if name in own}
    each = _per_prompt(SamplingParams() if params is None else params, len(batch), "params")
    chats = [Chat(frontend, one, its, **own) for one, its in zip(batch, each, strict=True)]
    prompts = _with_scheduling([one.prompt for one in chats], **scheduling)
    collector = OutputCollector()
    groups = [one.generations(made, collector) for one, made in zip(chats, prompts, strict=True)]
    return _completed(groups, collector, lambda index, output: chats[index].parsed(output))


def stream(
    frontend: Frontend,
    prompt: TextOrIds | Sequence[Message],
    params: SamplingParams | None,
    listener: Listener,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    **scheduling: Unpack[SchedulingKeywords],
) -> Sequence[Request]:
    require_task(frontend.model, "generate")
    given: Any = prompt
    if isinstance(given, Sequence) and given and isinstance(given[0], Mapping):
        made = frontend.prompts.from_messages(given, chat_template_kwargs, mm_processor_kwargs)
    else:
        made = frontend.prompts.from_text(given)
    (scheduled,) = _with_scheduling([made], **scheduling)
    return frontend.generations(scheduled, params or SamplingParams(), listener)


def logits(frontend: Frontend, prompt: TextOrIds) -> Call[Array]:
    collector = OutputCollector()
    request = frontend.evaluation(frontend.prompts.from_text(prompt), collector)
    return Call([request], collector, lambda events: events[0])


def pool(
    frontend: Frontend, task: Task, prompts: PoolingInputs, **keywords: Unpack[EmbeddingKeywords]
) -> Call[Array]:
    require_task(frontend.model, task)
    inputs = [prompts] if is_conversation(prompts) else _as_batch(prompts)
    return _pool(
        frontend, inputs, numbered, lambda name: [name] * len(inputs), lambda v: v, **keywords
    )


def score(
    frontend: Frontend,
    queries: Contents,
    documents: Contents,
    **keywords: Unpack[PoolingKeywords],
) -> Call[Array]:
    scoring = Scoring(frontend.model, queries, documents)
    if instruction := instruction_among(keywords.get("chat_template_kwargs")):
        keywords["instruction"] = keywords.get("instruction") or instruction
    return _pool(
        frontend, scoring.inputs, scoring.naming, scoring.prompt_names, scoring.scores, **keywords
    )


def _completed(
    groups: list[list[Generation]],
    collector: OutputCollector,
    finish: Callable[[int, CompletionOutput], CompletionOutput],
) -> Call[list[RequestOutput]]:
    """`finish` gets each output, with the index of its prompt."""

    def combine(events: list[Any]) -> list[RequestOutput]:
        outputs = dict(events)
        return [
            group[0].result([finish(index, outputs[request]) for request in group])
            for index, group in enumerate(groups)
        ]

    return Call([request for group in groups for request in group], collector, combine)


def _pool(
    frontend: Frontend,
    inputs: Sequence[Any],
    naming: Naming,
    prompt_names: Callable[[PromptName], Sequence[PromptName]],
    finish: Callable[[Array], Array],
    truncate_prompt_tokens: int | None = None,
    use_activation: bool = True,
    prompt_name: str | None = None,
    instruction: str | None = None,
    dimensions: int | None = None,
    add_special_tokens: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    **scheduling: Unpack[SchedulingKeywords],
) -> Call[Array]:
    _check_kind("use_activation", use_activation, bool, "True or False")
    _check_kind("add_special_tokens", add_special_tokens, bool | None, "True or False")
    _check_kind("chat_template_kwargs", chat_template_kwargs, Mapping | None, "a dict")
    _check_kind("mm_processor_kwargs", mm_processor_kwargs, Mapping | None, "a dict")
    processor, limit, collector = frontend.prompts, frontend.engine.max_model_len, OutputCollector()
    names = prompt_names(asked_prompt(prompt_name, instruction))
    options = ChatOptions(chat_template_kwargs, mm_processor_kwargs, add_special_tokens)
    inputs = with_chats(processor, inputs, options, naming, names)
    frames_texts = add_special_tokens is not False
    prompts = pooling_prompts(
        processor, inputs, limit, truncate_prompt_tokens, frames_texts, naming, names
    )
    requests = frontend.poolings(
        _with_scheduling(list(prompts), **scheduling),
        collector,
        use_activation=use_activation,
        dimensions=dimensions,
    )
    spec = frontend.model["pooling"]
    width = dimensions or spec.get("truncate_dim", spec["width"])

    def combine(events: list[Any]) -> Array:
        vectors = np.array([request.vector for request in requests], np.float32)
        return finish(vectors.reshape(len(requests), width))

    return Call(requests, collector, combine)


def _check_kind(name: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise RequestError(f"{name} must be {wanted}, not {value!r}", name)


def _as_batch(prompts: Any) -> Sequence[Any]:
    if not is_list_like(prompts):
        return [prompts]  # text, or what is refused as one prompt
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], Integral) else prompts


def _per_prompt(value: Any, count: int, name: str) -> Sequence[Any]:
    values = value if isinstance(value, Sequence) else [value] * count
    if len(values) != count:
        raise RequestError(f"there are {count} prompts and {len(values)} values of {name}", name)
    return values


def _with_scheduling(
    prompts: list[Prompt], priority: int | Sequence[int] = 0, cache_salt: str = ""
) -> list[Prompt]:
    if not isinstance(cache_salt, str):
        raise RequestError(f"cache_salt must be a string, not {cache_salt!r}", "cache_salt")
    if isinstance(priority, int) and not priority and not cache_salt:
        return prompts
    ranks = _per_prompt(priority, len(prompts), "priority")
    if not all(isinstance(rank, Integral) for rank in ranks):
        raise RequestError(f"priority must be an integer, not {priority!r}", "priority")
    return [
        replace(prompt, priority=rank, cache_salt=cache_salt)
        for prompt, rank in zip(prompts, ranks, strict=True)
    ]
