"""A request for the program's output at every position of a prompt."""

import numpy as np

from aotpack.runtime.engine.request import Listener, Prompt, Request
from aotpack.runtime.targets import Array


class Evaluation(Request):
    """Its listener gets one array of [tokens, width]."""

    def __init__(self, prompt: Prompt, listener: Listener, width: int) -> None:
        super().__init__(prompt, listener)
        self.first_wanted = 0
        self._output = np.empty((len(self.token_ids), width), np.float32)

    def consume(self, rows: Array) -> None:
        self._output[self.first_wanted : self.first_wanted + len(rows)] = rows
        self.first_wanted += len(rows)
        self.finished = self.first_wanted == len(self.token_ids)

    def report(self) -> None:
        if self.finished:
            self.listener(self._output)
