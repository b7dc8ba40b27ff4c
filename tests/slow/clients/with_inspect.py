"""Uses the servers that slow_clients.py names as a user of Inspect would, and writes down what Inspect made of them."""

import asyncio
import json
import sys
from pathlib import Path

from loopback import refuse_other_hosts

refused = refuse_other_hosts()

import inspect_ai  # noqa: E402
from inspect_ai.dataset import Sample  # noqa: E402
from inspect_ai.model import ContentReasoning, GenerateConfig, get_model  # noqa: E402
from inspect_ai.scorer import includes  # noqa: E402
from inspect_ai.solver import generate, use_tools  # noqa: E402
from inspect_ai.tool import tool  # noqa: E402

setup = json.loads(sys.argv[1])


def connect(provider, server, **arguments):
    name = f"{provider}/{server['model']}"
    return get_model(name, base_url=server["url"], api_key="none", config=GenerateConfig(max_retries=0), **arguments)


def run_agent(provider, **arguments):
    cities = []

    @tool
    def weather():
        async def execute(city: str):
            """Tells the weather.

            Args:
                city: Where.
            """
            cities.append(city)
            return "rain"

        return execute

    task = inspect_ai.Task(
        dataset=[Sample(setup["question"], target="rains")],
        solver=[use_tools(weather()), generate()],
        scorer=includes(),
        message_limit=10,
    )
    model = connect(provider, setup["scripted"], **arguments)
    [log] = inspect_ai.eval(task, model=model, reasoning_effort="low", display="none", log_dir="logs")
    assert log.status == "success", log.error
    [sample] = log.samples
    parts = [part for message in sample.messages for part in message.content_list]
    return {
        "cities": cities,
        "reasoning": [part.reasoning for part in parts if isinstance(part, ContentReasoning)],
        "answer": sample.output.completion,
        "accuracy": log.results.scores[0].metrics["accuracy"].value,
    }


async def too_long(provider):
    async with connect(provider, setup["steered"]) as model:
        output = await model.generate("~" * 2000)
    return output.stop_reason


async def logprobs(provider):
    config = GenerateConfig(max_tokens=1, temperature=0, logprobs=True, prompt_logprobs=1)
    async with connect(provider, setup["steered"]) as model:
        output = await model.generate(setup["question"], config=config)
    [choice] = output.choices
    return [token.logprob for token in choice.prompt_logprobs.content + choice.logprobs.content]


observed = {}
for provider in ("openai-api/steerline", "vllm"):
    observed[provider] = {
        "agent": run_agent(provider, stream=False),
        "streamed agent": run_agent(provider, stream=True),
        "too long": asyncio.run(too_long(provider)),
    }
observed["logprobs"] = asyncio.run(logprobs("vllm"))
Path("observed.json").write_text(json.dumps(observed | {"refused": refused}))
