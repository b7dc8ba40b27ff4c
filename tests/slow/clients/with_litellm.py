"""Uses the servers that slow_clients.py names as a user of LiteLLM would, and writes down what LiteLLM made of them."""

import json
import sys
from pathlib import Path

from loopback import refuse_other_hosts

refused = refuse_other_hosts()

import litellm  # noqa: E402

setup = json.loads(sys.argv[1])
question = {"role": "user", "content": setup["question"]}


def chat(provider, server, messages, stream=False, **arguments):
    name = f"{provider}/{server['model']}"
    reply = litellm.completion(
        name, messages, api_base=server["url"], api_key="none", max_retries=0, stream=stream, **arguments
    )
    if stream:
        reply = litellm.stream_chunk_builder(list(reply))
    return reply.choices[0]


def run_agent(provider, stream):
    first = chat(provider, setup["scripted"], [question], stream, tools=setup["tools"], tool_choice="auto").message
    cities = [json.loads(call.function.arguments)["city"] for call in first.tool_calls]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in first.tool_calls]
    second = chat(provider, setup["scripted"], [question, first, *results], stream, tools=setup["tools"]).message
    return {"cities": cities, "reasoning": [first.reasoning_content], "answer": second.content}


def too_long(provider):
    try:
        chat(provider, setup["steered"], [{"role": "user", "content": "~" * 2000}])
    except litellm.BadRequestError as error:
        return type(error).__name__


def logprob(provider):
    choice = chat(provider, setup["steered"], [question], max_tokens=1, temperature=0, logprobs=True)
    return choice.logprobs.content[0].logprob


observed = {}
for provider in ("openai", "hosted_vllm"):
    observed[provider] = {
        "agent": run_agent(provider, stream=False),
        "streamed agent": run_agent(provider, stream=True),
        "too long": too_long(provider),
        "logprob": logprob(provider),
    }
Path("observed.json").write_text(json.dumps(observed | {"refused": refused}))
