"""How a completion ends, with a scripted model."""

import pytest
from tokenizers import Tokenizer, decoders, models

from aotpack.runtime import SamplingParams
from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.request import Prompt

WORDS = ["a", "xE", "N", "Dy", "END", "<7>", "<9>"]


def complete(words, end_words=(), max_model_len=99, **params):
    """The pieces of text that are streamed when the model says `words`, and the last output."""
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "a"))
    tokenizer.decoder = decoders.Fuse()
    events = []
    request = Generation(
        Prompt([0]),
        events.append,
        params=SamplingParams(temperature=0, **params)._with_defaults({}),
        index=0,
        stream=True,
        tokenizer=tokenizer,
        end_ids=[WORDS.index(word) for word in end_words],
        max_model_len=max_model_len,
    )
    for word in words:
        if not request.finished:
            request.append(WORDS.index(word))
            request.report()
    return [output.text for _, output in events], events[-1][1]


def test_a_stop_string_across_tokens_is_never_shown():
    pieces, last = complete(["xE", "N", "Dy", "a"], stop="END")
    assert (pieces, last.finish_reason, last.stop_reason) == (["x", "", ""], "stop", "END")


def test_held_text_comes_out_when_the_length_limit_comes_first():
    pieces, last = complete(["xE", "N", "Dy"], stop="END", max_tokens=2)
    assert (pieces, last.finish_reason) == (["x", "EN"], "length")


def test_a_stop_string_in_the_last_token_counts_as_a_stop_and_can_be_kept():
    pieces, last = complete(
        ["xE", "N", "Dy"], stop="END", max_tokens=3, include_stop_str_in_output=True
    )
    assert ("".join(pieces), last.finish_reason) == ("xEND", "stop")


def test_a_stop_string_is_passed_over_until_min_tokens():
    pieces, _ = complete(["END", "a", "a", "END", "a"], stop="END", min_tokens=2)
    assert "".join(pieces) == "ENDaa"


@pytest.mark.parametrize("end", ["<7>", "<9>"])
def test_each_end_token_stops_and_is_not_printed(end):
    pieces, last = complete(["a", end, "a"], end_words=["<7>", "<9>"])
    assert ("".join(pieces), last.finish_reason, last.stop_reason) == ("a", "stop", None)


def test_ignore_eos_leaves_the_requests_own_stop_ids():
    pieces, last = complete(
        ["<7>", "N", "a"], end_words=["<7>"], ignore_eos=True, stop_token_ids=[2]
    )
    assert ("".join(pieces), last.stop_reason) == ("<7>", 2)


def test_the_context_ends_a_completion():
    pieces, last = complete(["a"] * 9, max_model_len=4, max_tokens=50)
    assert ("".join(pieces), last.finish_reason) == ("aaa", "length")
