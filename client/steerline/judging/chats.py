"""The one-question chats that judging and tuning put to the served model."""

from steerline.judging.wording import ANY_QUESTION
from steerline.runner import checks
from steerline.runner.block import PromptBlock
from steerline.runner.runner import Runner
from steerline_data.errors import SteerlineError
from steerline_data.prompt import Prompt
from steerline_data.specs import TokenizeSpec


def chat(question: str, system: str | None = None, prefill: str = "") -> Prompt:
    messages = [{"role": "user", "content": question}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    return Prompt(messages=messages, prefill=prefill)


async def takes_system_prompts(runner: Runner) -> bool:
    """Tells whether the model has a chat template, and one with a place for a system prompt."""
    task = await runner.task(TokenizeSpec(), PromptBlock.of([chat(ANY_QUESTION, "Be brief.", prefill="Yes")]))
    try:
        await checks.tokenize(task)
    except SteerlineError:
        return False
    return True
