"""Holds one engine loaded, and measures it each time that compare.py asks.

usage: worker.py MODEL SOURCE ENGINE:FORMAT FOLDER, with a line "speed" or "quality" for each turn
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from engines import ENGINES
from workload import Text, quality, speeds


def main(model: str, source: str, name: str, folder: str) -> None:
    # Libraries print as they please, so the answers get the real standard output to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    kind, form = name.split(":")
    engine = ENGINES[kind](source, form, Path(folder, f"{kind.replace('.', '')}-{form}"))
    text = Text.of(model)
    reference = Path(folder, "float32-logits.npy")
    print("{}", file=answers)
    for line in sys.stdin:
        if line.strip() == "speed":
            # Start over before the text runs out, with an offset that no cached prefix matches.
            if text.cursor > len(text.tokens) - 8192:
                text.cursor = 1 + text.cursor % 61
            result = speeds(engine.generate, text, repeats=1)
        else:
            logits = np.concatenate([engine.logits(window) for window in text.windows()])
            if name == "transformers:float32":
                np.save(reference, logits)
            result = quality(np.load(reference), logits)
        print(json.dumps(result), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
