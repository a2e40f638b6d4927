"""/v1/completions."""

from collections.abc import Iterator
from itertools import islice

from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.grammars.sources import GrammarSpec
from aotpack.runtime.outputs.results import CompletionOutput
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.server.handler import Json
from aotpack.runtime.server.openai.generation import GenerationHandler
from aotpack.runtime.server.openai.logprobs import CompletionLogprobs, prompt_logprobs
from aotpack.runtime.server.openai.protocol import CompletionRequest
from aotpack.runtime.server.openai.structured_outputs import answer_grammar
from aotpack.runtime.server.protocol import as_batch
from aotpack.runtime.server.request_tracker import Choice, GenerationTracker
from aotpack.runtime.server.service import Service


class CompletionHandler(GenerationHandler[CompletionRequest]):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, request: CompletionRequest) -> None:
        self._prompts: list[str | list[int]] = as_batch(request.prompt)
        super().__init__(service, request, len(self._prompts))
        self._logprobs: dict[int, CompletionLogprobs] = {}

    async def prepare(self, tracker: GenerationTracker) -> list[Generation]:
        service, request, processor = self.service, self.request, self.frontend.prompts
        params, spec = await service.run_in_thread(self._settings)
        grammar = await service.grammar(spec)

        def make(given: str | list[int]) -> list[Generation]:
            if isinstance(given, str):
                service.text_limits.check_plain(given)
                given = processor.encode(given, add_special_tokens=request.add_special_tokens)
            prompt = request.with_scheduling(processor.from_text(given))
            return self.frontend.generations(prompt, params, tracker.listener, grammar=grammar)

        # One prompt at a time, so that a disconnect stops the rest.
        groups = [await service.run_in_thread(make, given) for given in self._prompts]
        return [generation for group in groups for generation in group]

    def whole(self, choice: Choice, output: CompletionOutput) -> Json:
        request, generation = self.request, choice.generation
        entry: Json = {
            "index": choice.index,
            "text": output.text,
            "logprobs": None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        prompt_ids = generation.prompt.token_ids
        tokens, tops = output.token_ids, output.top_logprobs
        logprobs: list[float | None] = [*output.logprobs]
        if choice.index not in self._logprobs:
            names, as_ids = self.service.token_names, request.return_tokens_as_token_ids
            self._logprobs[choice.index] = CompletionLogprobs(names, as_ids)
            if request.return_token_ids:
                entry["prompt_token_ids"] = prompt_ids
            if request.echo:
                entry["text"] = self._prompt_text(choice) + output.text
                tokens = prompt_ids + tokens
                logprobs = [None, *generation.prompt_logprobs, *logprobs]
                count, before = request.logprobs, generation.prompt_top_logprobs
                tops = [{}, *(dict(islice(top.items(), count)) for top in before), *tops]
            if request.prompt_logprobs is not None:
                entry["prompt_logprobs"] = prompt_logprobs(
                    names, generation, request.prompt_logprobs
                )
        if request.logprobs is not None:
            entry["logprobs"] = self._logprobs[choice.index].of(tokens, logprobs, tops)
        if request.return_token_ids:
            entry["token_ids"] = output.token_ids
        return entry

    def deltas(self, choice: Choice, output: CompletionOutput) -> Iterator[Json]:
        yield self.whole(choice, output)

    def is_slow_to_render(self, choice: Choice) -> bool:
        return self.request.echo and choice.index not in self._logprobs

    def _settings(self) -> tuple[SamplingParams, GrammarSpec | None]:
        request = self.request
        # The engine runs a prompt with no answer only to score it.
        scores_prompt = request.echo and (request.logprobs is not None or request.max_tokens == 0)
        wanted = [request.prompt_logprobs, (request.logprobs or 0) if scores_prompt else None]
        most = max((count for count in wanted if count is not None), default=None)
        params = request.to_sampling_params(logprobs=request.logprobs, prompt_logprobs=most)
        return params, answer_grammar(request)

    def _prompt_text(self, choice: Choice) -> str:
        given = self._prompts[choice.index // self.request.n]
        if isinstance(given, str) and choice.generation.params.truncate_prompt_tokens is None:
            return given
        ids = choice.generation.prompt.token_ids
        return str(self.frontend.prompts.tokenizer.decode(ids, skip_special_tokens=False))
