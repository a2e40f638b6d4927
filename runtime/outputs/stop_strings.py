"""Finds stop strings in streamed text."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, but holds back a tail that could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self.found: str | None = None
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""

    def push(self, text: str, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        if self.found:
            return ""
        old, text = len(self._held), self._held + text
        # A match that lies wholly in the old text was skipped because of `min_tokens`.
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if matches:
            # The first to be completed, so that where tokens happen to end makes no difference.
            end, start, self.found = min(matches)
            self._held = ""
            return text[: end if self._keep_stop else start]
        safe = next((i for i in range(len(text)) if self._could_begin(text[i:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_begin(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
