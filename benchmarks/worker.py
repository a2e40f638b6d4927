"""Holds one engine loaded, and measures it each time that compare.py asks.

usage: worker.py MODEL SOURCE ENGINE:FORMAT FOLDER, with a line "speed" or "quality" for each turn
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from engines import ENGINES
from workers import answer_questions
from workload import Text, quality, speeds


def load(model: str, source: str, name: str, folder: str) -> Callable[[str], Any]:
    kind, form = name.split(":")
    engine = ENGINES[kind](source, form, Path(folder, f"{kind.replace('.', '')}-{form}"))
    text = Text.of(model)
    reference = Path(folder, "float32-logits.npy")

    def measure(question: str) -> dict[str, float]:
        if question == "speed":
            # Start over before the text runs out, with an offset that no cached prefix matches.
            if text.cursor > len(text.tokens) - 8192:
                text.cursor = 1 + text.cursor % 61
            return speeds(engine.generate, text, repeats=1)
        logits = np.concatenate([engine.logits(window) for window in text.windows()])
        if name == "transformers:float32":
            np.save(reference, logits)
        return quality(np.load(reference), logits)

    return measure


if __name__ == "__main__":
    answer_questions(load)
