"""Captions photos, offline.

aotpack build HuggingFaceTB/SmolVLM-256M-Instruct -o vision.pkg
python caption.py vision.pkg PHOTO...
"""

import argparse
import sys
from pathlib import Path

from aotpack.runtime import LLM, AotpackError, RequestError, SamplingParams

QUESTION = "Describe this photo in one sentence."
PARAMS = SamplingParams(temperature=0, max_tokens=60)
MAX_PIXELS = 512 * 512  # time and memory grow with a picture's area


def caption(llm: LLM, photo: Path) -> str:
    content = [{"type": "image", "image": photo}, {"type": "text", "text": QUESTION}]
    (answer,) = llm.chat([{"role": "user", "content": content}], PARAMS)
    return " ".join(answer.text.split())


def main() -> int:
    parser = argparse.ArgumentParser(description="Captions photos, offline.")
    parser.add_argument("package", help="a model that takes images")
    parser.add_argument("photos", nargs="+", type=Path)
    args = parser.parse_args()
    status = 0
    with LLM(args.package, max_pixels=MAX_PIXELS, kv_cache_memory="64M") as llm:
        for photo in args.photos:
            try:
                print(f"{photo}: {caption(llm, photo)}", flush=True)
            except RequestError as error:  # one bad file does not stop the rest
                print(error, file=sys.stderr)
                status = 1
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except AotpackError as error:
        sys.exit(str(error))
