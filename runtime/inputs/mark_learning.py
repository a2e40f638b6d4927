"""Finds the marks around a model's answer and its reasoning, from what its template writes."""

import re
from itertools import permutations, product

from aotpack.runtime.inputs.call_learning import ABOUT_THINKING, shared_start
from aotpack.runtime.inputs.sample_turns import ANSWER, Samples, answering
from aotpack.runtime.inputs.tool_history import Message
from aotpack.runtime.outputs.message_form import REASONING_KEYS, TAG, ReasoningMarks

_THOUGHT = "sample_thought"
_END_OF_THINKING = re.compile(r"</(?:\w+:)?think>|\[/THINK\]")
_EMPTY_REASONING = re.compile(rf"((?:{TAG.pattern})\w*)\s*({TAG.pattern})\s*\Z")
_SPLIT_AT = re.compile(rf"""split\(['"]({TAG.pattern})['"]\)""")


def learn_answer_marks(samples: Samples, call: Message) -> tuple[str, str]:
    """An answer has marks of its own if they come before neither a call nor a new turn."""
    before, after = samples.around_answer
    others = (samples.written(call), samples.prompt())
    opening = before[max(len(shared_start(before, other)) for other in others) :].strip()
    if not TAG.match(opening) or ABOUT_THINKING.search(opening):
        return "", ""
    return opening, "".join(TAG.findall(samples.until_end(after))[:1])


def learn_reasoning(
    samples: Samples, call: Message, header: tuple[str, str] | None
) -> tuple[ReasoningMarks | None, str]:
    """The marks, and the key of a message that the template takes past reasoning from."""
    keys = [key for key in REASONING_KEYS if key in samples.source]
    for turn, key in product((answering(), call), keys):  # some keep only what led to a call
        before, found, after = samples.written({**turn, key: _THOUGHT}).partition(_THOUGHT)
        tags = [tag for tag in TAG.finditer(before) if not header or tag[0] == header[0]]
        if not found or not tags or not (end := TAG.match(after.lstrip())):
            continue
        closing = after.partition(header[0])[0].strip() if header else end[0]
        opening = before[tags[-1].start() :].strip()
        if ABOUT_THINKING.search(opening):  # or it may only be the start of any text
            return ReasoningMarks(opening, closing), key
    return _unwritten_reasoning(samples), REASONING_KEYS[0]


def _unwritten_reasoning(samples: Samples) -> ReasoningMarks | None:
    """Many templates write no past reasoning. They only ask for it, forbid it, or cut it out."""
    if end := _END_OF_THINKING.search(samples.source.replace("<think>", "</think>")):
        return ReasoningMarks(end[0].replace("/", ""), end[0])
    if "enable_thinking" in samples.source:
        empty = _EMPTY_REASONING.search(samples.prompt(enable_thinking=False))
        if empty and ABOUT_THINKING.search(empty[1]):
            return ReasoningMarks(empty[1], empty[2])
    for opening, closing in permutations(sorted(set(_SPLIT_AT.findall(samples.source)))[:4], 2):
        text = samples.written(answering(opening + _THOUGHT + closing + ANSWER))
        if ANSWER in text and _THOUGHT not in text:
            return ReasoningMarks(opening, closing)
    return None
