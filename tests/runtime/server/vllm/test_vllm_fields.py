"""vLLM's own fields of a generation, and /tokenizer_info."""

import numpy as np
import pytest
import transformers

from aotpack.runtime import LLM, RequestError, SamplingParams, StructuredOutputsParams

PROMPT = [5, 6, 7, 8, 9]
MESSAGES = [{"role": "user", "content": "Hello there"}]


def post(server, path="/v1/completions", **fields):
    usual = {"prompt": PROMPT} if path == "/v1/completions" else {"messages": MESSAGES}
    usual |= {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
    return server.http.post(path, json=usual | fields)


def choice(server, **fields):
    return post(server, **fields).raise_for_status().json()["choices"][0]


def greedy(llm, prompt, may_follow):
    answer = []
    for _ in range(12):
        ranked = np.argsort(-llm.logits(prompt + answer)[-1], kind="stable").tolist()
        answer.append(next(token for token in ranked if may_follow(answer, token)))
    return answer


def test_only_allowed_tokens_are_drawn(server, llm):
    allowed = [20, 31, 42, 53]
    expected = greedy(llm, PROMPT, lambda _, token: token in allowed)
    assert choice(server, allowed_token_ids=allowed)["token_ids"] == expected


@pytest.mark.parametrize("length", [1, 2, 3])
def test_a_bad_word_loses_its_last_token(length, server, llm, checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("qwen3"))
    letters = tokenizer.convert_tokens_to_ids(list("QZXJ"))
    plain = choice(server, allowed_token_ids=letters)["token_ids"]
    word = plain[2 : 2 + length]

    def may_follow(answer, token):
        return token in letters and [*answer, token][-length:] != word

    got = choice(server, allowed_token_ids=letters, bad_words=[tokenizer.decode(word)])
    assert got["token_ids"] == greedy(llm, PROMPT, may_follow) != plain


def test_bans_that_leave_no_token_fail_their_own_request(llm):
    only_a = StructuredOutputsParams(choice=["a"])
    with pytest.raises(RequestError, match="allowed_token_ids leaves no token"):
        llm.generate(PROMPT, SamplingParams(allowed_token_ids=[5], structured_outputs=only_a))
    assert llm.generate(PROMPT, SamplingParams(max_tokens=1))[0].token_ids


def test_truncation_keeps_the_prompts_end(server, llm):
    got = choice(server, truncate_prompt_tokens=2)
    assert got["prompt_token_ids"] == PROMPT[-2:]
    assert got["token_ids"] == choice(server, prompt=PROMPT[-2:])["token_ids"]
    limit = server.http.get("/package").json()["max_model_len"]
    got = choice(server, prompt=PROMPT * limit, truncate_prompt_tokens=-1)
    assert (len(got["prompt_token_ids"]), len(got["token_ids"])) == (limit - 12, 12)
    reply = post(server, "/v1/chat/completions", truncate_prompt_tokens=3, store=True).json()
    assert reply["usage"]["prompt_tokens"] == 3


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_prompt_logprobs_give_each_token_its_rank_and_the_likeliest(path, server, llm):
    reply = post(server, path, prompt_logprobs=2).json()
    holder = reply["choices"][0] if path == "/v1/completions" else reply
    (first, *rows), prompt = holder["prompt_logprobs"], holder["prompt_token_ids"]
    assert first is None
    for row, token, logits in zip(rows, prompt[1:], llm.logits(prompt)[:-1], strict=True):
        ranked, logprobs = np.argsort(-logits).tolist(), logits - np.logaddexp.reduce(logits)
        assert set(map(int, row)) == {token, *ranked[:2]}
        for key, entry in row.items():
            assert entry["rank"] == ranked.index(int(key)) + 1
            assert entry["logprob"] == pytest.approx(logprobs[int(key)], abs=1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        *({"allowed_token_ids": ids} for ids in ([], [-1], [10**6])),
        *({"bad_words": words} for words in ([""], [" "], ["a"] * 1025, ["a" * 257])),
        *({"truncate_prompt_tokens": count} for count in (0, -2, 10**6)),
        {"prompt_logprobs": 21},
        {"prompt_logprobs": 1, "stream": True},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_wrong_value_is_refused_by_name(fields, server):
    reply = post(server, **fields)
    assert reply.status_code == 400
    assert reply.json()["error"]["param"].startswith(next(iter(fields)))


def test_tokenizer_info_has_the_checkpoints_own_tokens_and_template(server, checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("qwen3"))
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == (
        tokenizer.eos_token,
        tokenizer.chat_template,
    )


def test_an_engines_seed_repeats_a_run_but_not_a_request(tiny_package):
    def two_answers(seed):
        with LLM(tiny_package, threads=1, seed=seed) as llm:
            params = SamplingParams(temperature=5, max_tokens=8, ignore_eos=True)
            return [result.token_ids for result in llm.generate([PROMPT, PROMPT], params)]

    first = two_answers(1)
    assert first == two_answers(1) != two_answers(2) and first[0] != first[1]
