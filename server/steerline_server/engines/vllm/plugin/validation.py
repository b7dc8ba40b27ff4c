"""Where requests enter vLLM: each spec is checked here, so that none can fail in the engine, and the cache salted."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

from vllm.config import VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.speech_to_text.transcription.protocol import TranscriptionRequest
from vllm.entrypoints.speech_to_text.translation.protocol import TranslationRequest
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.utils import length_from_prompt_token_ids_or_embeds
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor

from steerline_data.errors import SteerlineError
from steerline_server.engines.vllm.options import KEY, PluginOptions, is_on, model_info
from steerline_server.engines.vllm.payloads import Instructions
from steerline_server.engines.vllm.plugin.spec import SpecReader

_HttpBody: TypeAlias = CompletionRequest | ChatCompletionRequest | TranscriptionRequest | TranslationRequest


@functools.cache
def install() -> None:
    """Wraps vLLM's methods, once in a process."""
    _wrap(InputProcessor, "__init__", _start)
    _wrap(InputProcessor, "process_inputs", _admit)
    _wrap(AsyncLLM, "generate", _check_before_streaming)
    for body in (CompletionRequest, ChatCompletionRequest, TranscriptionRequest, TranslationRequest):
        _wrap(body, "to_beam_search_params", _refuse_beam_search)


def _wrap(owner: type, name: str, wrapper: Callable[..., object]) -> None:
    """Replaces a method with `wrapper`, which gets the original and then the method's arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: object, **named: object) -> object:
        return wrapper(original, *args, **named)

    setattr(owner, name, wrapped)


def _start(
    init: Callable[..., None], processor: InputProcessor, vllm_config: VllmConfig, *args: object, **named: object
) -> None:
    processor.steerline = None  # a process may also hold engines that do not use us
    if is_on(vllm_config):
        processor.steerline = SpecReader(model_info(vllm_config), PluginOptions.of(vllm_config))
    init(processor, vllm_config, *args, **named)


def _admit(
    process_inputs: Callable[..., EngineCoreRequest], processor: InputProcessor, *args: object, **named: object
) -> EngineCoreRequest:
    """Returns the request for the engine, with its spec checked and packed, and a salt that covers its steering."""
    request = process_inputs(processor, *args, **named)
    if processor.steerline is None:
        return request
    params = request.sampling_params
    steering_salt = None
    if KEY in (params.extra_args or ()):
        length = length_from_prompt_token_ids_or_embeds(request.prompt_token_ids, request.prompt_embeds)
        with _bad_request():
            if request.resumable:
                raise SteerlineError("a prompt that arrives as a stream cannot be steered")
        instructions = _instructions(processor.steerline, params.extra_args[KEY], length, params)
        params.extra_args = params.extra_args | {KEY: instructions.pack()}  # the dict may be the caller's own
        steering_salt = instructions.salt()
    if steering_salt or request.cache_salt:
        # A plain request's own salt is hashed too, or it could be chosen to equal a steered one's.
        request.cache_salt = hashlib.sha256(repr((steering_salt, request.cache_salt)).encode()).hexdigest()
    return request


def _check_before_streaming(
    generate: Callable[..., object],
    llm: AsyncLLM,
    prompt: object,
    sampling_params: SamplingParams,
    *args: object,
    **named: object,
) -> object:
    """Checks a spec at once. `generate` does nothing until it is iterated, when a stream has got status 200."""
    reader = llm.input_processor.steerline
    extra = sampling_params.extra_args or {}
    if reader and KEY in extra and isinstance(prompt, Mapping) and prompt.get("type") in ("token", "multimodal"):
        instructions = _instructions(reader, extra[KEY], len(prompt["prompt_token_ids"]), sampling_params)
        sampling_params = sampling_params.clone()
        sampling_params.extra_args = extra | {KEY: instructions}
    return generate(llm, prompt, sampling_params, *args, **named)


def _refuse_beam_search(to_params: Callable[..., object], body: _HttpBody, *args: object, **named: object) -> object:
    with _bad_request():
        if KEY in (body.vllm_xargs or ()):
            raise SteerlineError("vLLM's beam search drops vllm_xargs, and would run unsteered")
    return to_params(body, *args, **named)


def _instructions(reader: SpecReader, spec: object, length: int, params: SamplingParams) -> Instructions:
    """Returns what the workers are to do for this spec, on a prompt of `length` tokens."""
    if isinstance(spec, Instructions):  # made in this process: no request body can hold one
        return spec
    with _bad_request():
        return reader.instructions(spec, length, params)


@contextmanager
def _bad_request() -> Iterator[None]:
    """Turns our errors into the one that vLLM answers with status 400."""
    try:
        yield
    except SteerlineError as error:
        raise VLLMValidationError(str(error), parameter=KEY) from None
