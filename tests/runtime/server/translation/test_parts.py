"""A chunk that holds several tokens, as with a draft model, may span several parts."""

from aotpack.runtime.server.anthropic.protocol import CountTokensRequest
from aotpack.runtime.server.anthropic.writer import MessageWriter
from aotpack.runtime.server.translation.chat_draft import ChatDraft

USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}}


def test_a_call_ends_before_the_text_that_shares_its_last_chunk():
    request = CountTokensRequest(messages=[{"role": "user", "content": "Hi"}])
    writer = MessageWriter(ChatDraft(request, "messages"), "tiny", max_tokens=9)

    def write(**delta):
        return writer.chunk({"choices": [{"delta": delta, "finish_reason": None}], "usage": USAGE})

    write(tool_calls=[{"id": "a", "function": {"name": "first", "arguments": '{"x": '}}])
    second = {"id": "b", "function": {"name": "second", "arguments": "{}"}}
    events = write(content="And", tool_calls=[{"function": {"arguments": "1}"}}, second])
    assert [part.text for part in writer.parts] == ['{"x": 1}', "And", "{}"]
    assert events.index("1}") < events.index("content_block_stop") < events.index("And")
