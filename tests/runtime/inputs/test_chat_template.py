import pytest

from aotpack.runtime import RequestError
from aotpack.runtime.inputs.chat_template import ChatTemplate
from aotpack.runtime.inputs.messages import normalize
from support import tokenizers

MESSAGES = [{"role": "user", "content": "<é> {{ 1 + 1 }}"}, {"role": "assistant", "content": "b"}]


def test_the_dialect_equals_that_of_transformers():
    source = """{% for message in messages %}
        {% if loop.index > 1 %}
            {% generation %}{{ message.content }}{% endgeneration %}{% break %}
        {% endif %}
        {{ {"z": message.content, "a": 1} | tojson }}
        {{ eos_token }}{{ strftime_now("%Y") | length }}
    {% endfor %}{{ tools is none }}{{ extra }}{{ add_generation_prompt }}"""
    expected = tokenizers.byte_level().apply_chat_template(
        MESSAGES, chat_template=source, tokenize=False, add_generation_prompt=True, extra=3
    )
    assert (
        ChatTemplate(source, {"eos_token": "<|im_end|>"}).render(MESSAGES, {"extra": 3}) == expected
    )


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "not valid"),
    ],
)
def test_a_template_that_misbehaves_gives_an_error(source, reason):
    with pytest.raises(RequestError, match=reason):
        ChatTemplate(source, {}).render(MESSAGES, {})


def test_parts_are_joined_and_nulls_dropped_for_a_text_model():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "user", "content": parts, "name": None},
        {"role": "assistant", "content": None},
    ]
    assert normalize(messages)[0] == [
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": ""},
    ]


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        ([], "messages"),
        ("hello", "messages"),
        ([{"content": "a"}], "messages[0]"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "content": 3}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "messages[0].content[0]"),
    ],
)
def test_a_malformed_message_is_named(messages, field):
    with pytest.raises(RequestError) as raised:
        normalize(messages)
    assert raised.value.field == field
