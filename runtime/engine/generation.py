"""A request that samples tokens until something stops it."""

from collections.abc import Collection

from tokenizers import Tokenizer

from aotpack.runtime.engine.banned_tokens import BannedTokens
from aotpack.runtime.engine.grammars.constraint import Constraint, Grammar
from aotpack.runtime.engine.request import Listener, Prompt, Request
from aotpack.runtime.engine.sampler import NOT_FINITE_MESSAGE, Sampler, logprobs_of, require_finite
from aotpack.runtime.errors import EngineError
from aotpack.runtime.outputs.detokenizer import Detokenizer
from aotpack.runtime.outputs.results import CompletionOutput, FinishReason, RequestOutput
from aotpack.runtime.outputs.stop_strings import StopStrings
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.targets import NOT_FINITE, Array, Draw


class Generation(Request):
    """One completion. Its listener gets (this, CompletionOutput): at the end, or each step."""

    def __init__(
        self,
        prompt: Prompt,
        listener: Listener,
        *,
        params: SamplingParams,
        index: int,
        stream: bool,
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        max_model_len: int,
        grammar: Grammar | None = None,
        banned: BannedTokens | None = None,
    ) -> None:
        super().__init__(prompt, listener)
        self.params = params
        self.index = index
        self.prompt_logprobs: list[float] = []
        self.prompt_top_logprobs: list[dict[int, float]] = []
        self.prompt_ranks: list[int] = []  # from 1, for the likeliest token
        if params.prompt_logprobs is not None:
            self.first_wanted = 0
        self._stream = stream
        self.stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else end_ids)}
        self._max_length = max_model_len
        if params.max_tokens is not None:
            self._max_length = min(max_model_len, len(self.token_ids) + params.max_tokens)
        self._sampler = Sampler(params, index, self.token_ids, self.stop_ids, banned)
        self._constraint = Constraint(grammar) if grammar else None
        self._raw_logits: Array | None = None  # while a draw is under way, for its logprobs
        self._detokenizer = Detokenizer(tokenizer, self.token_ids, params.skip_special_tokens)
        self._stop_strings = StopStrings(params.stop, params.include_stop_str_in_output)
        self._undecoded: list[int] = []
        self._unreported = CompletionOutput(index=index)

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return self._max_length - len(self.token_ids)

    @property
    def needs_logits(self) -> bool:
        """Otherwise it needs only the tokens of its `plain_draws`."""
        reads = self.params.logprobs is not None or self.params.prompt_logprobs is not None
        return bool(reads or self._constraint or self._sampler.adjusts)

    def plain_draws(self, first_row: int, count: int) -> list[Draw]:
        """For its next token, and for the one after each of its drafts."""
        return [self._sampler.next_draw(first_row + ahead, ahead) for ahead in range(count)]

    def consume(self, rows: Array) -> None:
        for logits in rows:
            self.first_wanted += 1
            if self.first_wanted < len(self.token_ids):
                self._score_prompt_token(logits)
            else:
                self._finish("length")

    def prepare_draw(self, output: Array, row: int) -> Draw:
        """Applies the grammar's mask and the penalties to that row of logits, in place."""
        adjusts = self._constraint or self._sampler.adjusts
        if self.params.logprobs is not None:
            self._raw_logits = output[row].copy() if adjusts else output[row]
        if self._constraint:
            require_finite(output[row].max())  # the mask could hide a NaN
            self._constraint.mask(output[row])
        if adjusts:
            self._sampler.adjust(output[row])
        return self._sampler.next_draw(row)

    def fork_sampling(self) -> tuple[Sampler, Constraint | None]:
        """Copies, with which a draft model can draw the next tokens as this will."""
        return self._sampler.fork(), self._constraint.fork() if self._constraint else None

    def append(self, token: int) -> None:
        if token == NOT_FINITE:
            raise EngineError(NOT_FINITE_MESSAGE)
        self._sampler.record(token)
        if self._constraint:
            self._constraint.advance(token)
        self.token_ids.append(token)
        self.first_wanted += 1
        self._unreported.token_ids.append(token)
        if self._raw_logits is not None:
            logprob, top = logprobs_of(self._raw_logits, token, self.params.logprobs or 0)
            self._unreported.logprobs.append(logprob)
            self._unreported.top_logprobs.append(top)
            self._raw_logits = None

        if token in self.stop_ids:
            self._finish("stop", token if token in self.params.stop_token_ids else None)
            return
        self._undecoded.append(token)
        if self.params.stop:  # the text decides whether there is a next token
            self._decode()
        if self._stop_strings.found or (self._constraint and self._constraint.is_complete):
            self._finish("stop")
        elif len(self.token_ids) == self._max_length:
            self._finish("length")

    def report(self) -> None:
        self._decode()
        if self.finished or (self._stream and self._unreported.token_ids):
            output, self._unreported = self._unreported, CompletionOutput(index=self.index)
            self.listener((self, output))

    def result(self, outputs: list[CompletionOutput]) -> RequestOutput:
        return RequestOutput(
            prompt_token_ids=self.prompt.token_ids,
            outputs=outputs,
            num_cached_tokens=self.cached_tokens or 0,
            prompt_logprobs=self.prompt_logprobs,
            prompt_top_logprobs=self.prompt_top_logprobs,
        )

    def _score_prompt_token(self, logits: Array) -> None:
        token = self.token_ids[self.first_wanted]
        logprob, top = logprobs_of(logits, token, self.params.prompt_logprobs or 0)
        self.prompt_logprobs.append(logprob)
        self.prompt_top_logprobs.append(top)
        self.prompt_ranks.append(1 + int((logits > logits[token]).sum()))

    def _decode(self) -> None:
        for token in self._undecoded:
            self._write(self._detokenizer.push(token))
        self._undecoded.clear()

    def _write(self, text: str) -> None:
        may_stop = len(self.token_ids) - len(self.prompt.token_ids) >= self.params.min_tokens
        self._unreported.text += self._stop_strings.push(text, may_stop)

    def _finish(self, reason: FinishReason, stop_token: int | None = None) -> None:
        """A stop string that has been found takes the place of `reason`."""
        self._decode()
        self._write(self._detokenizer.flush())
        found = self._stop_strings.found
        self._unreported.text += self._stop_strings.flush()
        self._unreported.finish_reason = "stop" if found else reason
        self._unreported.stop_reason = found or stop_token
        self.finished = True
