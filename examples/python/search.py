"""Answers a question from a folder of notes, with an embedder and a chat model in one process.

aotpack build sentence-transformers/all-MiniLM-L6-v2 -o embedder.pkg
aotpack build HuggingFaceTB/SmolLM2-360M-Instruct -o chat.pkg
python search.py embedder.pkg chat.pkg FOLDER QUESTION
"""

import argparse
import re
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from aotpack.runtime import LLM, AotpackError, SamplingParams

PASSAGE_CHARACTERS = 600
PASSAGES_SHOWN = 3


class Passage(NamedTuple):
    file: Path
    text: str


def read_passages(folder: Path) -> list[Passage]:
    files = sorted(file for pattern in ("*.md", "*.txt") for file in folder.rglob(pattern))
    return [
        Passage(file.relative_to(folder), text)
        for file in files
        for paragraph in re.split(r"\n\s*\n", file.read_text("utf-8-sig", errors="replace"))
        for text in textwrap.wrap(paragraph, PASSAGE_CHARACTERS)
    ]


def closest(embedder: LLM, question: str, passages: list[Passage]) -> list[Passage]:
    """An app that takes many questions would call `embed` once, and keep the vectors."""
    texts = [passage.text for passage in passages]
    scores = embedder.score(question, texts, truncate_prompt_tokens=-1)
    return [passages[index] for index in (-scores).argsort()[:PASSAGES_SHOWN]]


def answer(chat: LLM, question: str, passages: list[Passage]) -> None:
    notes = "\n\n".join(passage.text for passage in reversed(passages))  # the best goes last
    content = f"{notes}\n\nAnswer from the text above: {question}"
    params = SamplingParams(temperature=0, max_tokens=100)
    for piece in chat.stream([{"role": "user", "content": content}], params):
        print(piece.text, end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers a question from a folder of notes.")
    parser.add_argument("embedder")
    parser.add_argument("chat")
    parser.add_argument("folder", type=Path, help="of .md and .txt files")
    parser.add_argument("question")
    args = parser.parse_args()
    if not (passages := read_passages(args.folder)):
        sys.exit(f"{args.folder} has no text in .md or .txt files")
    with (
        LLM(args.embedder) as embedder,
        # An answer that quotes its sources is what speculation speeds up.
        LLM(args.chat, kv_cache_memory="256M", speculative_config={"method": "ngram"}) as chat,
    ):
        found = closest(embedder, args.question, passages)
        for passage in found:
            print(f"[{passage.file}] {textwrap.shorten(passage.text, 80)}")
        answer(chat, args.question, found)


if __name__ == "__main__":
    try:
        main()
    except AotpackError as error:
        sys.exit(str(error))
