"""For one chat request: the tools that the model sees, its grammar, and its answer's parser."""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from aotpack.runtime.engine.grammars.constraint import Grammar
from aotpack.runtime.engine.grammars.sources import GrammarSpec
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.conversation import Tool
from aotpack.runtime.inputs.template_traits import TemplateTraits
from aotpack.runtime.inputs.tool_grammar import MessageGrammar
from aotpack.runtime.outputs.message_parser import DeltaMessage, MessageParser, Parser
from aotpack.runtime.outputs.results import CompletionOutput
from aotpack.runtime.params.sampling import SamplingParams

ToolChoice = str | Mapping[str, Any]
Reader = Callable[[CompletionOutput], DeltaMessage]

_PROMPT_TAIL = 8192  # tokens, in which a response template looks for the message's start


class ChatPlan:
    def __init__(
        self,
        traits: TemplateTraits,
        tools: Sequence[Tool],
        choice: ToolChoice,
        allows_several: bool,
        answer: GrammarSpec | None,
        *,
        begun: str,
        skip_special_tokens: bool,
    ) -> None:
        """`answer` is the grammar for text, and `begun` a message that the model is to continue."""
        mode, allowed, named = _read_choice(choice)
        self.tools = [] if mode == "none" else list(tools)
        if len(set(map(_name, self.tools))) < len(self.tools):
            raise RequestError("two tools have the same name", "tools")
        if allowed is not None:
            self.tools = _named(self.tools, allowed)
        if mode == "required" and not self.tools:
            raise RequestError("tool_choice asks for a call, and there are no tools", "tool_choice")
        callable_ = _named(self.tools, [named]) if named else self.tools
        self._schemas = {_name(t): t["function"].get("parameters") or {} for t in callable_}
        self._allows_several = allows_several and not named
        self._traits, self._answer, self._begun = traits, answer, begun
        self._rules = MessageGrammar(traits, self._schemas, self._allows_several, bool(begun))
        self.grammar = self._grammar(mode == "required", allowed is not None)

        # A grammar writes the learned form, and so does a model that gets the plain prompt.
        template = None if self.grammar else traits.response_template
        is_usable = template and (not self.tools or (template.reads_calls and traits.lists_tools))
        self._response_template = template if is_usable else None
        needs_special_tokens = bool(is_usable) or traits.has_special_marks(bool(self.tools))
        self._hides_special_tokens = needs_special_tokens and skip_special_tokens

    def for_engine(self, params: SamplingParams) -> SamplingParams:
        """The parser must see the marks that are special tokens."""
        return replace(params, skip_special_tokens=False) if self._hides_special_tokens else params

    def start(
        self, prompt: Sequence[int], grammar: Grammar | None
    ) -> tuple[Grammar | None, Callable[[], Reader]]:
        """Gives the grammar as it applies here, and what makes each completion's reader."""
        traits = self._traits
        if self._response_template:
            return grammar, self._readers_by_response_template(prompt)
        state = traits.reasoning_after(prompt, self._begun)
        if grammar and not self._rules.holds_reasoning:
            grammar = replace(grammar, thinking=traits.thinking(state, may_call=bool(self.tools)))
            if not grammar.thinking:  # the grammar applies from the first token, so all is answer
                state = "over"
        parser = partial(
            MessageParser,
            traits.form,
            state,
            self._schemas,
            allows_several=self._allows_several,
            is_constrained=grammar is not None,
            only_at_start=self._answer is not None,
        )
        return grammar, lambda: partial(self._read, parser(), set())

    def as_asked(self, text: str, token_ids: Iterable[int]) -> str:
        """Takes out those special tokens that were kept only for the parser."""
        if not self._hides_special_tokens:
            return text
        tokens = filter(None, map(self._traits.added_tokens.get, set(token_ids)))
        special = sorted((each.content for each in tokens if each.special), key=len, reverse=True)
        return re.sub("|".join(map(re.escape, special)), "", text) if special else text

    def _read(self, parser: Parser, added: set[int], output: CompletionOutput) -> DeltaMessage:
        """`added` gathers the completion's added tokens."""
        text = output.text
        if self._response_template and output.finish_reason == "stop" and output.token_ids:
            # An end token is not in the text, and the template may look for it.
            text += self._traits.endings.get(output.token_ids[-1], "")
        reasoning, content, calls = parser.push(text, final=output.finish_reason is not None)
        if self._hides_special_tokens:
            added.update(id_ for id_ in output.token_ids if id_ in self._traits.added_tokens)
        return DeltaMessage(self.as_asked(reasoning, added), self.as_asked(content, added), calls)

    def _readers_by_response_template(self, prompt: Sequence[int]) -> Callable[[], Reader]:
        from aotpack.runtime.outputs.response_template.parser import ResponseParser  # few need it

        template, traits = self._response_template, self._traits
        assert template
        tail = traits.tokenizer.decode(list(prompt[-_PROMPT_TAIL:]), skip_special_tokens=False)
        parser = partial(
            ResponseParser,
            template,
            tail,
            self._schemas,
            allows_several=self._allows_several,
            endings=list(traits.endings.values()),
        )
        return lambda: partial(self._read, parser(), set())

    def _grammar(self, is_forced: bool, is_subset: bool) -> GrammarSpec | None:
        if is_forced:
            return GrammarSpec(self._rules.only_calls(), "tools")
        if answer := self._answer:
            return GrammarSpec(self._rules.calls_or_answer(*answer.sources), answer.field)
        if any(tool["function"].get("strict") for tool in self.tools):
            return GrammarSpec(self._rules.text_then_calls(), "tools")
        if self.tools and is_subset:  # the history may tempt the model with other names
            loose = {name: {"type": "object"} for name in self._schemas}
            rules = MessageGrammar(self._traits, loose, self._allows_several, bool(self._begun))
            return GrammarSpec(rules.text_then_calls(), "tools")
        return None


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def _read_choice(choice: Any) -> tuple[str, list[str] | None, str | None]:
    """Its mode, the names that it narrows the tools to, and the one that it asks for."""
    match choice:
        case "none" | "auto" | "required":
            return choice, None, None
        case {"type": "allowed_tools", "allowed_tools": {"tools": [*tools]} as subset}:
            names = [_read_choice(tool)[2] for tool in tools]
            if (mode := subset.get("mode", "auto")) in ("auto", "required") and all(names):
                return mode, list(map(str, names)), None
        case {"function": {"name": str(name)}} if name:
            return "required", None, name
    message = 'tool_choice must be "auto", "none", "required", a named function or allowed_tools'
    raise RequestError(message, "tool_choice")


def _name(tool: Tool) -> str:
    return str(tool["function"]["name"])


def _named(tools: list[Tool], names: list[str]) -> list[Tool]:
    if unknown := min(set(names) - set(map(_name, tools)), default=None):
        raise RequestError(f"tool_choice names {unknown}, which tools lacks", "tool_choice")
    return [tool for tool in tools if _name(tool) in names]
