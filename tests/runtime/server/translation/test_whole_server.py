"""The translated routes with pictures, with a package that is swapped, and in a batch."""

import base64
import json
import shutil
import signal
import subprocess

import pytest

from support.documents import written_pdf
from support.packages import altered
from support.pictures import asking_about, blue_circle, saved
from support.server import COMMAND, serving, wait_until

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def seeing(package):
    with serving(package("smolvlm"), "--threads", 1) as server:
        yield server


@pytest.mark.parametrize("media_type", ["image/png", "application/pdf"])
def test_a_picture_or_a_document_gets_the_chats_answer(seeing, media_type):
    is_picture = media_type == "image/png"
    data = base64.b64encode(saved(blue_circle()) if is_picture else written_pdf()).decode()
    url = f"data:{media_type};base64,{data}"

    def post(path, **body):
        reply = seeing.http.post(path, json=body | GREEDY)
        assert reply.status_code == 200, reply.text
        return reply.json()

    chat = post("/v1/chat/completions", messages=asking_about(url, "What?"), max_tokens=5)
    text, count = chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"]

    image, file = (
        {"type": "input_image", "image_url": url},
        {"type": "input_file", "file_data": data},
    )
    parts = [image if is_picture else file, {"type": "input_text", "text": "What?"}]
    items = [{"role": "user", "content": parts}]
    response = post("/v1/responses", input=items, max_output_tokens=5)
    assert response["output"][0]["content"][0]["text"] == text
    assert response["usage"]["input_tokens"] == count
    after = post(
        "/v1/responses", input="?", previous_response_id=response["id"], max_output_tokens=1
    )
    assert after["usage"]["input_tokens"] > count

    source = {"type": "base64", "media_type": media_type, "data": data}
    block = {"type": "image" if is_picture else "document", "source": source}
    turns = [{"role": "user", "content": [block, {"type": "text", "text": "What?"}]}]
    assert post("/v1/messages", messages=turns, max_tokens=5)["content"][0]["text"] == text
    assert post("/v1/messages/count_tokens", messages=turns) == {"input_tokens": count}


@pytest.mark.parametrize("tools", [[], [{"type": "function", "name": "clock"}]])
def test_a_bad_picture_is_named_as_it_was_sent(seeing, tools):
    bad = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    items = [{"role": "user", "content": "Hi"}, {"role": "user", "content": [bad]}]
    body = {"input": items, "instructions": "Be brief.", "tools": tools}
    body |= {"tool_choice": "required"} if tools else {}
    error = seeing.http.post("/v1/responses", json=body).json()["error"]
    assert error["param"] == "input[1].content[0]" and error["param"] in error["message"]


def test_a_conversation_outlives_its_package(tiny_package, tmp_path):
    def shorten(manifest):
        manifest["model"]["max_model_len"] = 256

    served = shutil.copy(tiny_package, tmp_path / "served.pkg")
    with serving(served, "--threads", 1) as server:
        fields = {"model": server.model, "input": "Hi", "max_output_tokens": 3}
        first = server.client.responses.create(**fields)
        altered(tiny_package, tmp_path / "new.pkg", shorten).replace(served)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.client.models.list().data[0].max_model_len == 256)
        second = server.client.responses.create(**fields, previous_response_id=first.id)
        assert second.usage.input_tokens > first.usage.input_tokens


def test_a_batch_takes_both_dialects_and_stores_nothing(tiny_package, tmp_path):
    bodies = {
        "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
        "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4},
    }
    lines = [{"custom_id": url, "url": url, "body": body | GREEDY} for url, body in bodies.items()]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = [*COMMAND, "run-batch", tiny_package, "-i", "in.jsonl", "-o", "out.jsonl"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    replies = {result["custom_id"]: result["response"]["body"] for result in results}
    response, message = replies["/v1/responses"], replies["/v1/messages"]
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"]
    assert response["store"] is False
