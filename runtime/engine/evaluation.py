"""A request for the logits at every position of a prompt."""

import numpy as np

from aotpack.runtime.engine.request import Listener, Prompt, Request
from aotpack.runtime.targets import Array


class Evaluation(Request):
    """Its listener gets one array of [tokens, vocab]."""

    def __init__(self, prompt: Prompt, listener: Listener, vocab_size: int) -> None:
        super().__init__(prompt, listener)
        self.first_wanted = 0
        self._logits = np.empty((len(self.token_ids), vocab_size), np.float32)

    def consume(self, rows: Array) -> None:
        self._logits[self.first_wanted : self.first_wanted + len(rows)] = rows
        self.first_wanted += len(rows)
        self.finished = self.first_wanted == len(self.token_ids)

    def report(self) -> None:
        if self.finished:
            self.listener(self._logits)
