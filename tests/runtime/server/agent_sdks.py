"""One agent with one tool in each SDK, left at its defaults. It runs in the clients' environment.

usage: agent_sdks.py SDK QUESTION TOOL_RESULT. The SDK finds the server in its usual variables.
"""

import asyncio
import json
import os
import sys
from functools import partial
from urllib.parse import urlsplit

MODEL = "tiny"
SDK, QUESTION, TOOL_RESULT = sys.argv[1:]
SERVER = urlsplit(os.environ["OPENAI_BASE_URL"])
cities, addresses = [], set()


def keep_to_the_server(event, arguments):
    """It notes each try, since an SDK may swallow the error."""
    if event in ("socket.connect", "socket.sendto"):
        host, port = arguments[1][:2]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host, port = (*arguments, None)[:2]
    else:
        return
    addresses.add(address := (host.decode() if isinstance(host, bytes) else host, port))
    if address != (SERVER.hostname, SERVER.port):
        raise PermissionError(f"{address} is not the test's server")


def weather(city: str) -> str:
    """Tells the weather."""
    cities.append(city)
    return TOOL_RESULT


async def openai_responses():
    from openai import OpenAI

    client = OpenAI()
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "name": "weather", "parameters": parameters}]
    first = client.responses.create(model=MODEL, input=QUESTION, tools=tools)
    call = first.output[-1]
    output = weather(**json.loads(call.arguments))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    with client.responses.stream(
        model=MODEL, input=[result], tools=tools, previous_response_id=first.id
    ) as stream:
        return [event.delta for event in stream if event.type == "response.output_text.delta"]


async def anthropic_messages():
    from anthropic import Anthropic, beta_tool

    runner = Anthropic().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=1024,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[beta_tool(weather)],
        stream=True,
    )
    return [text for stream in runner for text in stream.text_stream]


async def openai_agents():
    from agents import Agent, Runner, function_tool

    agent = Agent("Forecaster", model=MODEL, tools=[function_tool(weather)])
    return [
        event.data.delta
        async for event in Runner.run_streamed(agent, QUESTION).stream_events()
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta"
    ]


async def pydantic_ai_agent(provider):
    from pydantic_ai import Agent

    async with Agent(f"{provider}:{MODEL}", tools=[weather]).run_stream(QUESTION) as result:
        return [text async for text in result.stream_text(delta=True, debounce_by=None)]


async def langchain_agent(provider, **settings):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    agent = create_agent(init_chat_model(f"{provider}:{MODEL}", **settings), [weather])
    chunks = agent.stream({"messages": [("user", QUESTION)]}, stream_mode="messages")
    return [chunk.text for chunk, _ in chunks if chunk.type != "tool" and chunk.text]


AGENTS = {
    "openai_responses": openai_responses,
    "anthropic_messages": anthropic_messages,
    "openai_agents": openai_agents,
    "pydantic_ai_openai": partial(pydantic_ai_agent, "openai"),
    "pydantic_ai_anthropic": partial(pydantic_ai_agent, "anthropic"),
    "langchain_openai": partial(langchain_agent, "openai"),
    "langchain_responses": partial(langchain_agent, "openai", use_responses_api=True),
    "langchain_anthropic": partial(langchain_agent, "anthropic"),
}

if __name__ == "__main__":
    sys.addaudithook(keep_to_the_server)
    pieces = asyncio.run(AGENTS[SDK]())
    print(json.dumps({"pieces": pieces, "cities": cities, "addresses": list(addresses)}))
