"""Counting prompts' tokens on the server, before any work is asked of the model."""

from collections.abc import Sequence

from steerline.client import Client
from steerline.runner.checks import too_long
from steerline_data.errors import SteerlineError
from steerline_data.prompt import Prompt
from steerline_data.specs import TemplateOptions


def checked_token_total(
    client: Client, prompts: Sequence[Prompt], template_options: TemplateOptions = None, bos: bool = False
) -> int:
    """Returns the prompts' total of tokens, and refuses them if any is too long for the server."""
    counted = client.tokenize(prompts, template_options=template_options, bos=bos)
    over_long_ids = [str(prompt.id) for prompt, tokens in zip(prompts, counted, strict=True) if tokens.too_long]
    if over_long_ids:
        raise SteerlineError(f"{too_long(client.info(), over_long_ids)}; shorten them")
    return sum(tokens.count for tokens in counted)
