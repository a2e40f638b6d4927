"""A short template for each form of tool call, with the quirks that published ones have."""
# ruff: noqa: RUF001 - some models do write their tags with wide bars

from tokenizers import AddedToken, Tokenizer

from aotpack.runtime.inputs.template_traits import TemplateTraits
from support import tokenizers

END = "<|im_end|>"
_NAME, _JSON = "{{ call.function.name }}", "{{ call.function.arguments|tojson }}"
_OBJECT = '{"name": "' + _NAME + '", "arguments": ' + _JSON
_PAIRS = "{% for key, value in call.function.arguments|items %}"
_VALUE = "{{ value if value is string else value|tojson }}"
_THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_SHORT_ID = "{{ raise_exception('bad id') if call.id|length != 9 else '' }}"
_LIST = "{% for tool in tools or [] %}{{ tool.function|tojson }}{% endfor %}"
_QUOTED = (
    "{% macro quoted(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v|items %}{{ k }}:{{ quoted(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ quoted(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v|tojson }}{% endif %}{% endmacro %}"
)


def _template(call, between="", around=("", ""), thought="", start=_LIST, calls="m.tool_calls"):
    """Line breaks are written as expressions, since Jinja drops one that follows a block."""
    return (
        f"{start}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{{{ m.content }}}}"
        f"{{% if m.tool_calls %}}{around[0]}{{% for call in {calls} %}}"
        f"{{% if not loop.first %}}{between}{{% endif %}}{call}{{% endfor %}}"
        f"{around[1]}{{% endif %}}"
        f"{END}\n{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant\n{{% endif %}}"
    ).replace("\n", "{{ '\\n' }}")


_CHANNELS = (
    "{% for tool in tools or [] %}{{ '// ' + tool.function.description + tool.function.name }}"
    "{% endfor %}{% for m in messages %}<|start|>{{ m.role }}{% if m.thinking %}"
    "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set call = m.tool_calls[0] %} to=functions."
    f"{_NAME}<|channel|>commentary json<|message|>{_JSON}{END}"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}"
    f"{END}"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

TEMPLATES = {
    "qwen_json": _template(f"<tool_call>\n{_OBJECT}}}\n</tool_call>", "\n", thought=_THINK),
    "qwen_function": _template(
        f"<tool_call>\n<function={_NAME}>\n{_PAIRS}<parameter={{{{ key }}}}>\n{_VALUE}\n"
        "</parameter>\n{% endfor %}</function>\n</tool_call>",
        "\n",
        thought=_THINK,
    ),
    "llama": _template(
        "{{ raise_exception('one call at most') if loop.length > 1 else '' }}"
        + _OBJECT.replace('"arguments"', '"parameters"')
        + "}"
    ),
    "mistral_list": _template(
        _SHORT_ID + _OBJECT + ', "id": "{{ call.id }}"}', ", ", ("[TOOL_CALLS][", "]")
    ),
    "mistral_ids": _template(
        f"{_SHORT_ID}[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ call.id }}}}[ARGS]{_JSON}"
    ),
    "mistral": _template(
        f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}", thought="[THINK]{{ m.reasoning_content }}[/THINK]"
    ),
    "gemma": _template(
        f"<|tool_call>call:{_NAME}{{{{ quoted(call.function.arguments) }}}}<tool_call|>",
        thought="<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
        start=_QUOTED + _LIST,
    ),
    "glm": _template(
        f"<tool_call>{_NAME}{_PAIRS}<arg_key>{{{{ key }}}}</arg_key><arg_value>{_VALUE}</arg_value>"
        "{% endfor %}</tool_call>",
        thought=_THINK,
    ),
    "deepseek_fenced": _template(
        f"<｜call▁begin｜>function<｜sep｜>{_NAME}\n```json\n"
        "{{ '' + call.function.arguments }}\n```<｜call▁end｜>",
        "\n",
        ("<｜calls▁begin｜>", "<｜calls▁end｜>"),
        _THINK,
        start="",
    ),
    "deepseek_typed": _template(
        f'<｜DSML｜invoke name="{_NAME}">\n{_PAIRS}<｜DSML｜parameter name="{{{{ key }}}}" '
        f'string="{{{{ (value is string)|tojson }}}}">{_VALUE}</｜DSML｜parameter>\n'
        "{% endfor %}</｜DSML｜invoke>\n",
        around=("\n\n<｜DSML｜calls>\n", "</｜DSML｜calls>"),
        thought=_THINK,
    ),
    "wrapped": _template(
        f'<function name="{_NAME}">{_PAIRS}<param name="{{{{ key }}}}">'
        "{% if value is string and '<' in value %}<![CDATA[{{ value }}]]>"
        f"{{% else %}}{_VALUE}{{% endif %}}</param>{{% endfor %}}</function>"
    ),
    "channels": _CHANNELS,
    "python": _template(
        f"{_NAME}({_PAIRS}{{{{ key }}}}={{{{ value|tojson }}}}{{{{ '' if loop.last else ', ' }}}}"
        "{% endfor %})",
        ", ",
        ("<|calls_start|>[", "]<|calls_end|>"),
    ),
}
_TAGS = (
    "<think> </think> <tool_call> </tool_call> [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] "
    '<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|start|> <|channel|> '
    "<|message|> <|end|> <|calls_start|> <|calls_end|> "
    "<｜calls▁begin｜> <｜call▁begin｜> <｜sep｜> <｜call▁end｜> <｜calls▁end｜>"
)


def with_special_tags(described, template):
    """A tokenizer, from its JSON, in which the template's tags are special tokens."""
    tokenizer = Tokenizer.from_str(described)
    tags = [AddedToken(tag, normalized=False) for tag in _TAGS.split() if tag in template]
    tokenizer.add_special_tokens(tags)
    return tokenizer


def traits_of(template, response_template=None, special=True):
    described = tokenizers.byte_level().backend_tokenizer.to_str()
    tokenizer = with_special_tags(described, template if special else "")
    return TemplateTraits(template, tokenizer, {}, [tokenizer.token_to_id(END)], response_template)
