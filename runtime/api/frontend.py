"""A loaded package with its engine running: what the Python API and the server share."""

import random
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING

from aotpack.runtime.api.draft_package import open_draft_package
from aotpack.runtime.engine.banned_tokens import BannedTokens
from aotpack.runtime.engine.caches.sizing import resolve_max_model_len
from aotpack.runtime.engine.core import Engine
from aotpack.runtime.engine.draft_model import DraftModel
from aotpack.runtime.engine.evaluation import Evaluation
from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.grammars.constraint import Grammar
from aotpack.runtime.engine.grammars.sources import grammar_spec
from aotpack.runtime.engine.pooling import Pooling
from aotpack.runtime.engine.request import Listener, Prompt
from aotpack.runtime.engine.thread import EngineThread
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.context_length import too_long
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import two_way_tokens
from aotpack.runtime.package.tasks import main_program
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.params.sampling import SamplingParams, is_within
from aotpack.runtime.targets import open_executor

if TYPE_CHECKING:
    from aotpack.runtime.engine.grammars.compiler import GrammarCompiler


class Frontend:
    """Validates and builds requests on the caller's thread, so that none can crash the engine."""

    def __init__(
        self, package: Package, options: EngineOptions, *, trust_grammars: bool = True
    ) -> None:
        self.options, self._trusts_grammars = options, trust_grammars
        self._seeds = None if options.seed is None else random.Random(options.seed)
        package.check_members()
        self.manifest = package.manifest
        self.model = package.manifest["model"]
        self.prompts = InputProcessor(package, options)
        longest = resolve_max_model_len(options, self.model["max_model_len"])
        is_encoder = main_program(self.manifest) == "encoder"
        # An encoder's text runs whole, and so does an image that attends both ways.
        overrun = options.max_num_batched_tokens + two_way_tokens(self.model)
        for_executor = options.for_executor(longest if is_encoder else overrun)
        with ExitStack() as on_failure:
            executor = open_executor(package, for_executor)
            on_failure.callback(executor.close)
            draft = None
            tokenizer = self.prompts.tokenizer
            if draft_package := open_draft_package(package, executor, tokenizer, options):
                draft = DraftModel(
                    open_executor(draft_package, options.for_executor()), draft_package
                )
                on_failure.callback(draft.executor.close)
            self.thread = EngineThread(partial(Engine, executor, package, options, draft))
            on_failure.pop_all()
        self.engine = self.thread.engine

    def generations(
        self,
        prompt: Prompt,
        params: SamplingParams,
        listener: Listener,
        *,
        stream: bool = True,
        grammar: Grammar | None = None,
    ) -> list[Generation]:
        """One request for each of the `n` completions, ready to submit.

        `grammar` takes the place of the one that `params` may ask for.
        """
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not {params!r}", "params")
        prompt = self._truncated(prompt, params)
        self._check_length(prompt, room=0 if params.max_tokens == 0 else 1)
        self.prompts.checked_ids(list(params.logit_bias), "logit_bias")
        self.prompts.checked_ids(list(params.stop_token_ids), "stop_token_ids")
        self.prompts.checked_ids(list(params.allowed_token_ids or ()), "allowed_token_ids")
        params = params._with_defaults(self.model["sampling_defaults"])
        if self._seeds and params.seed is None:
            params = replace(params, seed=self._seeds.getrandbits(64))
        banned = BannedTokens.of(params, self.prompts.tokenizer)
        if params.structured_outputs and not grammar:
            grammar = self.grammar_compiler.compile(grammar_spec(params.structured_outputs))
        longest = min(self.engine.max_model_len, self._room_in_positions(prompt))
        return [
            Generation(
                prompt,
                listener,
                params=params,
                index=index,
                stream=stream,
                tokenizer=self.prompts.tokenizer,
                end_ids=self.model["end_token_ids"],
                max_model_len=longest,
                grammar=grammar,
                banned=banned,
            )
            for index in range(params.n)
        ]

    @cached_property
    def grammar_compiler(self) -> "GrammarCompiler":
        from aotpack.runtime.engine.grammars.compiler import GrammarCompiler  # few requests need it

        return GrammarCompiler(self.prompts.tokenizer, self.model, self._trusts_grammars)

    def evaluation(self, prompt: Prompt, listener: Listener) -> Evaluation:
        self._check_length(prompt, room=0)
        (output,) = self.manifest["programs"][main_program(self.manifest)]["outputs"]
        return Evaluation(prompt, listener, output["width"] or 0)

    def poolings(
        self,
        prompts: Sequence[Prompt],
        listener: Listener,
        *,
        use_activation: bool = True,
        dimensions: int | None = None,
    ) -> list[Pooling]:
        if dimensions is not None:
            self._check_dimensions(dimensions)
        for prompt in prompts:
            self._check_length(prompt, room=0)
        method = self.model["pooling"]["method"]
        return [Pooling(prompt, listener, method, use_activation, dimensions) for prompt in prompts]

    def close(self) -> None:
        self.thread.close()

    def _truncated(self, prompt: Prompt, params: SamplingParams) -> Prompt:
        field = "truncate_prompt_tokens"
        kept, limit = params.truncate_prompt_tokens, self.engine.max_model_len
        if kept == -1:
            answer = params.max_tokens
            kept = limit - (1 if answer is None or answer >= limit else answer)
        if kept and kept > limit:
            raise RequestError(
                f"{field} must be at most {limit} (--max-model-len), not {kept}", field
            )
        if not kept or len(prompt.token_ids) <= kept:
            return prompt
        if prompt.images:
            raise RequestError(f"{field} cannot cut a prompt that has images or video", field)
        return replace(prompt, token_ids=prompt.token_ids[-kept:])

    def _check_dimensions(self, asked: int) -> None:
        """Few Matryoshka models say that they are, so one that lists no widths may have any."""
        spec = self.model["pooling"]
        width, trained = spec["width"], spec.get("matryoshka_dimensions")
        if spec["task"] != "embed":
            raise RequestError("dimensions is for embeddings", "dimensions")
        if not is_within(asked, Integral, 1, width):
            raise RequestError(f"dimensions must be from 1 to {width}, not {asked!r}", "dimensions")
        if trained and asked not in (sizes := {*trained, spec.get("truncate_dim", width), width}):
            listed = ", ".join(map(str, sorted(sizes)))
            message = f"dimensions must be one that this model lists ({listed}), not {asked}"
            raise RequestError(message, "dimensions")

    def _room_in_positions(self, prompt: Prompt) -> int:
        """In tokens. A video's time can run the positions ahead of them."""
        last = (
            len(prompt.token_ids) if prompt.positions is None else int(prompt.positions.max()) + 1
        )
        return self.model["max_model_len"] - last + len(prompt.token_ids)

    def _check_length(self, prompt: Prompt, room: int) -> None:
        length, limit = len(prompt.token_ids), self.engine.max_model_len
        if not length:
            raise RequestError("the prompt is empty", "prompt")
        if length + room > limit:
            advice = "The answer needs room in it too." if room else ""
            raise too_long(f"it has {length} tokens", limit, "prompt", advice=advice)
        if length + room > self._room_in_positions(prompt):
            message = (
                "the video is too long: this model counts its time in positions, and has "
                f"{self.model['max_model_len']} of them. Send a shorter one."
            )
            raise RequestError(message, "messages", code="context_length_exceeded")
