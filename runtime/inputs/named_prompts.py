"""Finds the prompt that sentence-transformers would put before a text."""

from typing import NamedTuple

from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.package.manifest import NamedPrompt

_NO_PROMPT = NamedPrompt(text="", pooled_from=0)


class Instruction(NamedTuple):
    """A request's own system message, in place of a saved prompt."""

    text: str


PromptName = str | Instruction | None


def asked_prompt(name: str | None, instruction: str | None) -> PromptName:
    if instruction is None:
        return name
    if not isinstance(instruction, str):
        raise RequestError(f"instruction must be a string, not {instruction!r}", "instruction")
    if name is not None:
        raise RequestError("give instruction or prompt_name, and not both", "instruction")
    return Instruction(instruction)


def saved_prompt(processor: InputProcessor, name: str | None) -> NamedPrompt:
    """No name gives the default prompt, and "" gives none."""
    assert processor.pooling
    prompts = processor.pooling.get("prompts", {})
    if name is None:
        name = processor.pooling.get("default_prompt_name", "")
    if not isinstance(name, str) or (name and name not in prompts):
        known = f"its prompts are: {', '.join(prompts)}" if prompts else "it has none"
        raise RequestError(f"this package has no prompt named {name!r}; {known}", "prompt_name")
    return prompts.get(name, _NO_PROMPT)


def named_prompt(
    processor: InputProcessor, name: PromptName, add_special_tokens: bool
) -> NamedPrompt:
    """Ready for `processor` to encode before a plain text."""
    if isinstance(name, Instruction):
        message = "instruction is not supported: this input does not pass through a chat template"
        raise RequestError(message, "instruction")
    prompt = saved_prompt(processor, name)
    missing = 0 if add_special_tokens else len(processor.framing_ids[0])
    return NamedPrompt(
        text=processor.keeping_special_tokens(prompt["text"]),
        pooled_from=max(0, prompt["pooled_from"] - missing),
    )
