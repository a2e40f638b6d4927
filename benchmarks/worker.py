"""Holds one engine loaded, and measures it each time that compare.py asks.

usage: worker.py MODEL SOURCE ENGINE:FORMAT FOLDER SETTING
SETTING is "short" or "long". Each turn is a line with a workload's name, "long" or "quality".
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from engines import ENGINES
from workers import answer_questions, engine_of
from workload import Text, long_speeds, quality, speed


def load(model: str, source: str, name: str, folder: str, setting: str) -> Callable[[str], Any]:
    kind, form, path = engine_of(name, folder)
    engine = ENGINES[kind](source, form, path, setting == "long")
    text = Text.of(model)
    reference = Path(folder, "float32-logits.npy")

    def measure(question: str) -> dict[str, float]:
        if question != "quality":
            if question == "long":
                return long_speeds(engine.token_times, text)
            return {question: speed(engine.generate, text, question)}
        logits = np.concatenate([engine.logits(window) for window in text.windows()])
        if name == "transformers:float32":
            np.save(reference, logits)
        size = sum(file.stat().st_size for file in [path, *path.glob("*")] if file.is_file())
        return quality(np.load(reference), logits) | {"megabytes": round(size / 1e6, 1)}

    return measure


if __name__ == "__main__":
    answer_questions(load)
