"""From a completion's prompts to token ids, as `vllm serve` makes them."""

from collections.abc import Callable

from steerline_data.errors import error_context
from steerline_data.prompt import Prompt
from steerline_server.calls.common import Backend
from steerline_server.transport.http.bodies import Completion


def completion_prompts(backend: Backend, body: Completion, check_cancelled: Callable[[], None]) -> list[Prompt]:
    backend.limits.check("streams", len(body.prompts) * body.n, "prompts times n", "send fewer at a time")
    prompts = []
    for index, given in enumerate(body.prompts):
        check_cancelled()
        with error_context(f"prompt {index}"):
            ids = backend.tokenizer.encode_text(given, body.add_special_tokens) if isinstance(given, str) else given
            prompts.append(Prompt(token_ids=ids))
    return prompts
