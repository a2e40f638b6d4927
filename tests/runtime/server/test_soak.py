"""2,000 mixed requests, 64 at a time, into a cache that holds only a few of them."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

from support.server import send_only, serving, wait_until

ROUNDS, REQUESTS_A_ROUND = 5, 400
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
CLOCK = {"type": "function", "function": {"name": "clock"}}
MALFORMED = [
    (TEXT, b'{"prompt": '),
    (TEXT, b"[" * 999),
    (TEXT, {"prompt": [10**9]}),
    (TEXT, {"prompt": ["fine", "x" * 600], "stream": True}),
    (CHAT, {"messages": [{"role": "user"}]}),
    (CHAT, {"messages": [{"role": "user", "content": "Hi"}], "top_p": 7}),
    (TEXT, {"prompt": "Hi", "structured_outputs": {"regex": "("}}),
]


def kinds_of_request(rng):
    for index in range(48):
        text = "A start that several of them share. " * (index % 3) + str(rng.random())
        body = {"seed": index, "max_tokens": rng.randint(4, 60), "priority": rng.randint(0, 1)}
        body |= rng.choice([{}, {"n": 2}, {"structured_outputs": {"regex": "[a-z ]{5,50}"}}])
        if index % 2:
            yield TEXT, body | {"prompt": text} | rng.choice([{}, {"echo": True, "logprobs": 2}])
        else:
            tools = {"tools": [CLOCK], "tool_choice": "required"} if index % 16 == 0 else {}
            yield CHAT, body | {"messages": [{"role": "user", "content": text}]} | tools


def tokens_of(server, path, body, stream):
    """Each choice's token ids and how it ended."""
    with send_only(server, body | {"stream": stream, "return_token_ids": True}, path) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    assert response.status == 200, text
    events = text.removesuffix("data: [DONE]\n\n").split("data: {")[1:]
    choices = {}
    for reply in ["{" + event for event in events] if stream else [text]:
        for choice in json.loads(reply)["choices"]:
            found = choices.setdefault(choice["index"], [])
            found += [*choice.get("token_ids", []), *filter(None, [choice["finish_reason"]])]
    return choices


def test_soak(tiny_package):
    rng = random.Random(0)
    kinds = list(kinds_of_request(rng))
    with serving(tiny_package, "--threads", 1, "--kv-cache-memory", "512K") as server:
        alone = [tokens_of(server, *kind, stream=False) for kind in kinds]

        # The workspace grows, 2 MB at a time, to fit the largest step. Chance must not pick when.
        largest = {"prompt": [7] * 512, "max_tokens": 0, "echo": True, "logprobs": 0}
        tokens_of(server, TEXT, largest, stream=False)

        def act(number):
            rng = random.Random(number)
            kind, stream = rng.randrange(len(kinds)), rng.random() < 0.5
            path, body = kinds[kind]
            if number % 10 == 0:
                path, body = rng.choice(MALFORMED)
                with send_only(server, body, path) as connection:
                    assert connection.getresponse().status == 400
            elif number % 10 == 5:
                endless = body | {"stream": stream, "max_tokens": 400, "ignore_eos": True}
                with send_only(server, endless, path) as connection:
                    if stream and rng.random() < 0.7:  # mid-answer. The others leave at once.
                        with connection.getresponse() as response:
                            response.readline()
            else:
                assert tokens_of(server, path, body, stream) == alone[kind]

        memory = []
        with ThreadPoolExecutor(64) as clients:
            for start in range(0, ROUNDS * REQUESTS_A_ROUND, REQUESTS_A_ROUND):
                list(clients.map(act, range(start, start + REQUESTS_A_ROUND)))
                wait_until(server.is_idle)
                memory.append(server.metric("process_resident_memory_bytes") / 2**20)

        preemptions = server.metric("vllm:num_preemptions_total")
        print(f"{preemptions:.0f} preemptions; resident MB after each round: {memory}")
        assert preemptions > 0
        assert server.metric("vllm:request_success_total", finished_reason="abort") > 0
        assert server.metric("vllm:request_success_total", finished_reason="error") == 0
        assert "ERROR" not in server.log
        assert memory[-1] - memory[1] < 4
        # The queue's every place is free again.
        assert (
            len(tokens_of(server, TEXT, {"prompt": ["a"] * 17, "n": 64, "max_tokens": 1}, False))
            == 1088
        )
