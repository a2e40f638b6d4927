"""Speculative decoding: gives requests their drafts, and counts those that were accepted."""

import logging
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from aotpack.runtime.engine.draft_model import DraftModelProposer
from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.ngram_proposer import NgramProposer
from aotpack.runtime.engine.request import Request
from aotpack.runtime.engine.scheduler import Chunk
from aotpack.runtime.params.speculative import NgramConfig, parse_speculative_config

logger = logging.getLogger("aotpack")


class SpecDecoder:
    """Prompt lookup drafts after a step. A draft model waits to see how busy the next one is."""

    def __init__(
        self,
        config: Mapping[str, Any] | None,
        can_go_back: bool,
        draft_model: DraftModelProposer | None,
    ) -> None:
        self.draft_model = draft_model
        self._config = parse_speculative_config(config)
        if self._config and not can_go_back:
            logger.info("Speculation is off, as this target cannot copy recurrent state.")
            self._config = None
        self._proposers = WeakKeyDictionary[Generation, NgramProposer]()
        self.drafts = self.draft_tokens = 0
        self.accepted_per_pos = [0] * (self._config.num_speculative_tokens if self._config else 0)

    def before_step(self) -> None:
        if self.draft_model and self._config:
            self.draft_model.propose(self._config.num_speculative_tokens)

    def update(self, chunk: Chunk, new_tokens: int, running: int) -> int:
        """Replaces the request's drafts. Returns how many of the chunk's were rejected."""
        if not (self._config and new_tokens and isinstance(request := chunk.request, Generation)):
            return 0
        drafted, accepted = chunk.end - (len(request.token_ids) - new_tokens), new_tokens - 1
        self.drafts += drafted > 0
        self.draft_tokens += drafted
        for position in range(accepted):
            self.accepted_per_pos[position] += 1
        request.drafts = []
        if isinstance(self._config, NgramConfig) and not request.finished:
            if not (proposer := self._proposers.get(request)):
                proposer = self._proposers[request] = NgramProposer(self._config)
            request.drafts = proposer.propose(request.token_ids, request.room - 1, running)
        return drafted - accepted

    def remove(self, request: Request) -> None:
        if self.draft_model:
            self.draft_model.remove(request)
