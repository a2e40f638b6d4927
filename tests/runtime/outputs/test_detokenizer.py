import random
from unittest import mock

import pytest

from aotpack.runtime.outputs.detokenizer import Detokenizer
from aotpack.runtime.outputs.stop_strings import StopStrings
from support import tokenizers


@pytest.fixture(scope="module", params=[tokenizers.byte_level, tokenizers.byte_fallback])
def tokenizer(request):
    return request.param().backend_tokenizer


def pieces_of(tokenizer, ids, prompt=()):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special=True)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def test_characters_that_arrive_a_byte_at_a_time_come_out_whole(tokenizer):
    ids = encode(tokenizer, "a🦜鬱")
    assert len(ids) >= 8
    assert [piece for piece in pieces_of(tokenizer, ids) if piece] == ["a", "🦜", "鬱"]


def test_the_stream_equals_decoding_at_once(tokenizer):
    rng = random.Random(0)
    alphabet = [*"ab  é\n鬱🦜\N{REPLACEMENT CHARACTER}", "</s>", "<|im_end|>", " then"]
    for _ in range(300):
        ids = encode(tokenizer, "".join(rng.choices(alphabet, k=rng.randrange(12))))
        assert "".join(pieces_of(tokenizer, ids)) == tokenizer.decode(ids)


def test_a_completion_keeps_the_space_that_joins_it_to_its_prompt(tokenizer):
    for prompt in ("once", "鬱"):
        ids, count = encode(tokenizer, prompt + " upon"), len(encode(tokenizer, prompt))
        assert "".join(pieces_of(tokenizer, ids[count:], ids[:count])) == " upon"


def test_a_character_that_is_cut_off_spoils_nothing_before_it(tokenizer):
    text = "".join(pieces_of(tokenizer, encode(tokenizer, "鬱🦜")[:-1]))
    assert text.rstrip("\N{REPLACEMENT CHARACTER}") == "鬱" != text


@pytest.mark.parametrize("cut", [0, 2], ids=["between characters", "inside one"])
def test_a_run_of_tokens_with_no_text_is_not_decoded_over_and_over(cut, tokenizer):
    special = [id_ for id_, token in tokenizer.get_added_tokens_decoder().items() if token.special]
    ids, silent = encode(tokenizer, "a🦜"), [special[0], tokenizer.get_vocab_size()] * 50
    ids[-4 + cut : -4 + cut] = silent
    watched = mock.Mock(wraps=tokenizer)
    assert "".join(pieces_of(watched, ids)) == "a🦜"
    assert max(len(call.args[0]) for call in watched.decode.call_args_list) < 10


def test_any_bytes_decode_as_they_would_at_once():
    tokenizer, rng = tokenizers.byte_level().backend_tokenizer, random.Random(0)
    likely = encode(tokenizer, "é鬱🦜\N{REPLACEMENT CHARACTER}\ud7ff a") * 30
    for _ in range(2000):
        ids = rng.choices([*likely, *range(tokenizer.get_vocab_size() + 2)], k=rng.randrange(12))
        assert "".join(pieces_of(tokenizer, ids)) == tokenizer.decode(ids)


@pytest.mark.parametrize("byte", [-4, -1], ids=["first bytes", "last bytes"])
def test_a_run_of_invalid_bytes_is_neither_held_back_nor_decoded_over_and_over(byte, tokenizer):
    ids = encode(tokenizer, "a🦜")
    watched = mock.Mock(wraps=tokenizer)
    pieces = pieces_of(watched, [ids[byte]] * 100 + ids[-4:])
    assert "".join(pieces) == "\N{REPLACEMENT CHARACTER}" * 100 + "🦜"
    assert max(map(len, pieces)) == 1
    assert max(len(call.args[0]) for call in watched.decode.call_args_list) < 10


def test_stop_strings_do_not_depend_on_where_the_pieces_end():
    rng = random.Random(0)
    for _ in range(2000):
        stops = ["".join(rng.choices("ab", k=rng.randint(2, 5))) for _ in range(2)]
        pieces = ["".join(rng.choices("abc", k=rng.randint(0, 3))) for _ in range(6)]
        text, finder = "".join(pieces), StopStrings(stops)
        found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        expected = text[: min(found)[1]] if found else text
        assert "".join(map(finder.push, pieces)) + finder.flush() == expected
