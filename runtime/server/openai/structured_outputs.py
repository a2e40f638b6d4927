"""The grammar that a request asks for, by any of its fields."""

from aotpack.runtime.engine.grammars.sources import GrammarSpec, grammar_spec
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs import tool_grammar
from aotpack.runtime.inputs.template_traits import TemplateTraits
from aotpack.runtime.outputs.message_parser import MessageParser
from aotpack.runtime.outputs.reasoning_parser import ReasoningParser
from aotpack.runtime.outputs.tags import CALL, ReasoningState
from aotpack.runtime.outputs.tool_parser import ToolCallParser
from aotpack.runtime.params.structured_outputs import StructuredOutputsParams
from aotpack.runtime.server.openai.protocol import (
    AllowedTools,
    ChatRequest,
    GenerationRequest,
    NamedTool,
    Tool,
)


def answer_grammar(request: GenerationRequest) -> GrammarSpec | None:
    wanted = request.response_format
    if wanted is None or wanted.type == "text":
        if request.structured_outputs is None:
            return None
        params = StructuredOutputsParams(**request.structured_outputs.model_dump(by_alias=True))
        return grammar_spec(params)
    if request.structured_outputs is not None:
        message = "give response_format or structured_outputs, not both"
        raise RequestError(message, "structured_outputs")
    if wanted.type == "json_object":
        params = StructuredOutputsParams(json_object=True)
    elif wanted.json_schema:
        params = StructuredOutputsParams(json=wanted.json_schema.schema_)
    else:
        field = "response_format.json_schema"
        raise RequestError(f"{field} is needed when the type is json_schema", field)
    return grammar_spec(params, "response_format")


class ToolPlan:
    """Which tools the model sees, the grammar for its calls, and how they are parsed."""

    def __init__(self, request: ChatRequest, traits: TemplateTraits) -> None:
        choice = request.tool_choice
        self.tools = [] if choice == "none" else request.tools
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise RequestError("two tools have the same name", "tools")
        self._is_subset = isinstance(choice, AllowedTools)
        if isinstance(choice, AllowedTools):
            self.tools = _named(self.tools, choice.allowed_tools.tools)
            choice = choice.allowed_tools.mode
        self._allows_several = request.parallel_tool_calls and not isinstance(choice, NamedTool)
        self._traits = traits
        self._answer = answer_grammar(request)
        self._is_forced = choice not in ("none", "auto")

        if self._is_forced and not self.tools:
            raise RequestError("tool_choice asks for a call, and there are no tools", "tool_choice")
        callable_ = _named(self.tools, [choice]) if isinstance(choice, NamedTool) else self.tools
        self._schemas = {tool.function.name: tool.function.parameters or {} for tool in callable_}
        if self.tools and not self._is_forced and not traits.tags_calls:
            raise RequestError(
                'tool_choice "auto" needs a chat template with a known form of tool call, and '
                'this model has none. Use "required", or name a tool.',
                "tool_choice",
            )
        self.grammar = self._grammar()

    def _grammar(self) -> GrammarSpec | None:
        schemas, rules = self._schemas, (self._traits, self._allows_several)
        if self._is_forced:
            return GrammarSpec(tool_grammar.only_calls(schemas, *rules), "tools")
        if self.tools and self._answer:
            sources = tool_grammar.calls_or_answer(schemas, *rules, *self._answer.sources)
            return GrammarSpec(sources, self._answer.field)
        if any(tool.function.strict for tool in self.tools):
            return GrammarSpec(tool_grammar.text_then_calls(schemas, *rules), "tools")
        if self.tools and self._is_subset:  # the history may tempt the model with other names
            any_arguments = {name: {"type": "object"} for name in schemas}
            return GrammarSpec(tool_grammar.text_then_calls(any_arguments, *rules), "tools")
        return self._answer

    def parser(self, state: ReasoningState) -> MessageParser:
        if not self.tools:
            return MessageParser(ReasoningParser(state), None, self._allows_several)
        tagged = self._traits.tags_calls
        # A grammar constrains a call in the reasoning only if it opens as the grammar's do.
        opening = f"{CALL}\n" if self.grammar else CALL
        return MessageParser(
            ReasoningParser(state, self._schemas if tagged else None, opening),
            ToolCallParser(self._schemas, tagged=tagged, only_at_start=self._answer is not None),
            self._allows_several,
        )


def _named(tools: list[Tool], chosen: list[NamedTool]) -> list[Tool]:
    names = {each.function.name for each in chosen}
    if unknown := min(names - {tool.function.name for tool in tools}, default=None):
        raise RequestError(f"tool_choice names {unknown}, which tools lacks", "tool_choice")
    return [tool for tool in tools if tool.function.name in names]
