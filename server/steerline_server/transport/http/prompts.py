"""From a completion's prompts to token ids, as `vllm serve` makes them."""

from steerline_data.errors import error_context
from steerline_data.prompt import Prompt
from steerline_server.calls.common import Backend, Request
from steerline_server.engines.tokens import Ids
from steerline_server.tokenization.tokens import Tokenizer
from steerline_server.transport.http.bodies import CompletionBody


def completion_prompts(backend: Backend, request: Request, body: CompletionBody, bos: bool) -> list[Prompt]:
    backend.limits.check("streams", len(body.prompts) * body.n, "prompts times n", "send fewer at a time")
    prompts = []
    for index, given in enumerate(body.prompts):
        request.check_cancelled()
        with error_context(f"prompt {index}"):
            if isinstance(given, str):
                ids = text_ids(backend.tokenizer, given, body.add_special_tokens, bos)
            else:
                ids = tuple(given)
            prompts.append(Prompt(token_ids=ids))
    return prompts


def text_ids(tokenizer: Tokenizer, text: str, add_special_tokens: bool, bos: bool, any_length: bool = False) -> Ids:
    """Returns a text's tokens. With `bos`, its special tokens include a start token that the tokenizer does not add."""
    ids = tokenizer.encode_text(text, add_special_tokens, any_length)
    if bos and add_special_tokens:
        return tokenizer.led_by_start_token(ids)
    return ids
