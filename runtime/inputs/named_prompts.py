"""Finds the prompt that sentence-transformers would put before a text."""

from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.package.manifest import NamedPrompt

_NO_PROMPT = NamedPrompt(text="", pooled_from=0)


def named_prompt(
    processor: InputProcessor, name: str | None, add_special_tokens: bool
) -> NamedPrompt:
    """Ready for `processor` to encode. No name gives the default prompt, and "" gives none."""
    assert processor.pooling
    prompts = processor.pooling.get("prompts", {})
    if name is None:
        name = processor.pooling.get("default_prompt_name", "")
    if not isinstance(name, str) or (name and name not in prompts):
        known = f"its prompts are: {', '.join(prompts)}" if prompts else "it has none"
        raise RequestError(f"this package has no prompt named {name!r}; {known}", "prompt_name")
    prompt = prompts.get(name, _NO_PROMPT)
    missing = 0 if add_special_tokens else len(processor.framing_ids[0])
    return NamedPrompt(
        text=processor.keeping_special_tokens(prompt["text"]),
        pooled_from=max(0, prompt["pooled_from"] - missing),
    )
