"""Chat templates with the quirks of published ones."""

from support.tokenizers import CHATML

_PARTS = (
    "{% macro shown(content) %}{% if content is string %}{{ content }}{% else %}"
    "{% for part in content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}"
    "{% endif %}{% endmacro %}"
)
_SYSTEM_APART = (
    "{% set given = messages[0].role == 'system' %}{% set turns = messages[given | int :] %}"
    "{% set system = messages[0].content if given else none %}"
)
_ALTERNATING = (
    "{% for turn in turns %}{% if turn.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Take turns, please.') }}{% endif %}{% endfor %}"
)
_LAST_QUESTION = (
    "{% set found = namespace(at=none) %}{% for m in messages %}"
    "{% set text = shown(m.content) | trim %}{% if m.role == 'user' and not "
    "(text.startswith('<tool_response>') and text.endswith('</tool_response>')) %}"
    "{% set found.at = loop.index %}{% endif %}{% endfor %}"
)


def _thinking(trim, opening):
    """Only answers after the last question keep their reasoning."""
    return (
        _PARTS + _LAST_QUESTION + "{% for m in messages %}{% set text = shown(m.content)" + trim
    ) + (
        " %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% set thought = '' %}"
        "{% if '</think>' in text %}"
        "{% set thought = text.split('</think>')[0].split('<think>')[-1] %}"
        "{% set text = text.split('</think>')[-1].lstrip('\\n') %}{% endif %}"
        "{% if found.at and loop.index > found.at and (loop.last or thought) %}"
        "<think>{{ thought }}</think>\n{% endif %}{% endif %}{{ text }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n" + opening
    )


def each_message(body, before="", after="Answer:"):
    return f"{before}{{% for m in messages %}}{body}<|im_end|>{{% endfor %}}{after}"


# These know pictures and clips.
OF_PARTS = {
    "chatml": CHATML,
    "default system": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
        + CHATML
    ),
    "qwen3": _thinking("", "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"),
    "qwen3.5": _thinking(" | trim", "<think>\n{{ '' if enable_thinking else '</think>' }}"),
    "smolvlm": (
        "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
        "{{ '' if m.content[0].type == 'image' else ' ' }}{% for part in m.content %}"
        "{{ '<|image_pad|>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n"
        "{% endfor %}Assistant:"
    ),
    "gemma": (
        _PARTS + _SYSTEM_APART + _ALTERNATING + "<|endoftext|>{% for turn in turns %}"
        "<|im_start|>{{ 'user' if turn.role == 'user' else 'model' }}\n"
        "{{ system ~ '\\n\\n' if given and loop.first }}{% if turn.content is string %}"
        "{{ turn.content | trim }}{% else %}{% for part in turn.content %}"
        "{{ shown([part]) | trim }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "<|im_start|>model\n"
    ),
}
OF_TEXT = {
    "llama 2": (
        _SYSTEM_APART + _ALTERNATING + "{% for turn in turns %}{% set text = turn.content %}"
        "{% if given and loop.first %}"
        "{% set text = '<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' + text %}"
        "{% endif %}{% if turn.role == 'user' %}<|im_start|>[INST] {{ text.strip() }} [/INST]"
        "{% else %} {{ text.strip() }} {{ eos_token }}{% endif %}{% endfor %}"
    ),
    "llama 3": (
        _SYSTEM_APART
        + "<|im_start|>system\n\nToday: {{ strftime_now('%d %b %Y, or %B (%m)') }}\n\n"
        "{{ (system or '') | trim }}<|im_end|>{% for turn in turns %}"
        "<|im_start|>{{ turn.role }}\n\n{{ turn.content | trim }}<|im_end|>{% endfor %}"
        "<|im_start|>assistant\n\n"
    ),
    "mistral": (
        _SYSTEM_APART + _ALTERNATING + "<|im_start|>{% for turn in turns %}"
        "{% if turn.role == 'user' %}[INST] {{ system + '\\n\\n' if given and loop.last }}"
        "{{ turn.content }}[/INST]{% else %} {{ turn.content | trim }}{{ eos_token }}{% endif %}"
        "{% endfor %}"
    ),
    "phi": (
        "{% for m in messages if m.role != 'system' or m.content %}"
        "<|{{ m.role }}|>\n{{ m.content }}<|im_end|>\n{% endfor %}<|assistant|>\n"
    ),
    "thinking that adds a turn": each_message(
        "{{ m.role }}: {{ m.content }}",
        before="{{ 'Think first.' if enable_thinking }}",
        after="{% if enable_thinking is false %}No thought.{% endif %}",
    ),
    "thinking that depends on the chat": each_message(
        "{{ m.role }}: {{ m.content }}",
        after="{% if messages[0].role == 'system' %}{% if enable_thinking %}Hm.{% endif %}"
        "{% endif %}Answer:",
    ),
    "switch in the system message": each_message(
        "{{ m.content.replace('/no_think', '') if m.role == 'system' else m.content }}",
        after="{{ '<think></think>' if '/no_think' in messages[0].content }}",
    ),
}
