"""Prepares one conversation of `LLM.chat`, and parses its answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from aotpack.runtime.api.frontend import Frontend
from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.grammars.sources import grammar_spec
from aotpack.runtime.engine.request import Listener, Prompt
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.chat_plan import ChatPlan, Reader, ToolChoice, new_call_id
from aotpack.runtime.inputs.conversation import Tool, checked_tools, render_conversation
from aotpack.runtime.inputs.messages import Message, normalize, text_of
from aotpack.runtime.outputs.call_arguments import json_value
from aotpack.runtime.outputs.message_parser import whole_calls
from aotpack.runtime.outputs.results import CompletionOutput
from aotpack.runtime.params.sampling import SamplingParams


class Chat:
    """Without `tools`, the messages reach the template as they are."""

    def __init__(
        self,
        frontend: Frontend,
        messages: Sequence[Message],
        params: SamplingParams,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not {params!r}", "params")
        if not isinstance(parallel_tool_calls, bool):
            raise RequestError("parallel_tool_calls must be True or False", "parallel_tool_calls")
        prompts, variables = frontend.prompts, chat_template_kwargs or {}
        begun = ""
        if variables.get("continue_final_message"):
            last = normalize(messages, prompts.placeholders)[0][-1]["content"]
            begun = last if isinstance(last, str) else "".join(map(text_of, last))
        wanted = params.structured_outputs
        self._frontend, self._params = frontend, params
        self._is_plain = tools is None and wanted is not None  # its grammar holds from the start
        self._plan = ChatPlan(
            prompts.traits,
            [] if tools is None else checked_tools(tools),
            tool_choice,
            parallel_tool_calls,
            grammar_spec(wanted) if wanted else None,
            begun=begun,
            skip_special_tokens=params.skip_special_tokens,
        )
        self._new_reader: Callable[[], Reader] | None = None
        if tools is None:
            self.prompt = prompts.from_messages(messages, variables, mm_processor_kwargs)
        else:
            text, sources = render_conversation(prompts, messages, self._plan.tools, variables)
            self.prompt = prompts.from_rendered(text, sources, mm_processor_kwargs)

    def generations(self, prompt: Prompt, listener: Listener) -> list[Generation]:
        """`prompt` is this chat's, with its scheduling."""
        frontend, plan, params, grammar = self._frontend, self._plan, self._params, None
        if not self._is_plain:
            compiled = frontend.grammar_compiler.compile(plan.grammar) if plan.grammar else None
            grammar, self._new_reader = plan.start(prompt.token_ids, compiled)
            params = plan.for_engine(params)
        return frontend.generations(prompt, params, listener, stream=False, grammar=grammar)

    def parsed(self, output: CompletionOutput) -> CompletionOutput:
        if not self._new_reader:
            return replace(output, content=output.text)
        reasoning, content, pieces = self._new_reader()(output)
        calls = [
            {
                "id": new_call_id(),
                "type": "function",
                "function": {"name": name, "arguments": value},
            }
            for name, arguments in whole_calls(pieces)
            if isinstance(value := json_value(arguments), dict)  # or it was cut short
        ]
        text = self._plan.as_asked(output.text, output.token_ids)
        return replace(output, text=text, content=content, reasoning=reasoning, tool_calls=calls)
