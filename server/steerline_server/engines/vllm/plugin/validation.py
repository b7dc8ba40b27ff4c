"""Where requests enter vLLM: each spec is checked here, so that none can fail in the engine, and the cache salted."""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.speech_to_text.transcription.protocol import TranscriptionRequest
from vllm.entrypoints.speech_to_text.translation.protocol import TranslationRequest
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.utils import length_from_prompt_token_ids_or_embeds
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor

from steerline_data.errors import SteerlineError
from steerline_server.engines.edits.from_steers import check_positions
from steerline_server.engines.vllm.job import Job, pack_edits
from steerline_server.engines.vllm.options import KEY, Options, is_on, model_info
from steerline_server.engines.vllm.plugin.spec import SpecReader


@functools.cache
def install() -> None:
    for owner, name, wrapper in (
        (InputProcessor, "__init__", _start),
        (InputProcessor, "process_inputs", _admit),
        (AsyncLLM, "generate", _check_before_streaming),
        (CompletionRequest, "to_beam_search_params", _refuse_beam_search),
        (ChatCompletionRequest, "to_beam_search_params", _refuse_beam_search),
        (TranscriptionRequest, "to_beam_search_params", _refuse_beam_search),
        (TranslationRequest, "to_beam_search_params", _refuse_beam_search),
    ):
        setattr(owner, name, _around(getattr(owner, name), wrapper))


def _around(method: Any, wrapper: Any) -> Any:
    return functools.wraps(method)(lambda *args, **named: wrapper(method, *args, **named))


def _start(init: Any, processor: Any, vllm_config: Any, *args: Any, **named: Any) -> None:
    # A process may also hold engines that do not use us.
    on = is_on(vllm_config)
    processor.steerline = SpecReader(model_info(vllm_config), Options.of(vllm_config)) if on else None
    init(processor, vllm_config, *args, **named)


def _admit(process_inputs: Any, processor: Any, *args: Any, **named: Any) -> Any:
    request = process_inputs(processor, *args, **named)
    if processor.steerline is None:
        return request
    params, steering = request.sampling_params, None
    if KEY in (params.extra_args or ()):
        length = length_from_prompt_token_ids_or_embeds(request.prompt_token_ids, request.prompt_embeds)
        with _bad_request():
            if request.resumable:
                raise SteerlineError("a prompt that arrives as a stream cannot be steered")
        job = _job(processor.steerline, params.extra_args[KEY], length, params)
        params.extra_args = params.extra_args | {KEY: job.pack()}  # the dict may be the caller's own
        steering = job.salt() if job.edits else None
    if steering or request.cache_salt:
        # A plain request's own salt is hashed too, or it could be chosen to equal a steered one's.
        request.cache_salt = hashlib.sha256(repr((steering, request.cache_salt)).encode()).hexdigest()
    return request


def _check_before_streaming(
    generate: Any, llm: Any, prompt: Any, sampling_params: Any, *args: Any, **named: Any
) -> Any:
    """`generate` does nothing until it is iterated, and by then a streamed reply has gone out with status 200."""
    reader, extra = llm.input_processor.steerline, sampling_params.extra_args or {}
    if reader and KEY in extra and isinstance(prompt, Mapping) and prompt.get("type") in ("token", "multimodal"):
        sampling_params = sampling_params.clone()
        sampling_params.extra_args = extra | {
            KEY: _job(reader, extra[KEY], len(prompt["prompt_token_ids"]), sampling_params)
        }
    return generate(llm, prompt, sampling_params, *args, **named)


def _refuse_beam_search(to_params: Any, request: Any, *args: Any, **named: Any) -> Any:
    with _bad_request():
        if KEY in (request.vllm_xargs or ()):
            raise SteerlineError("vLLM's beam search drops vllm_xargs, and would run unsteered")
    return to_params(request, *args, **named)


def _job(reader: SpecReader, spec: object, length: int, params: SamplingParams) -> Job:
    if isinstance(spec, Job):  # made in this process: no request body can hold one
        return spec
    with _bad_request():
        case = reader.case(spec, scores_prompt=params.prompt_logprobs is not None)
        check_positions(case, length, continued=params.max_tokens != 1)
    return Job(length, pack_edits(case, reader.model.hidden))


@contextmanager
def _bad_request() -> Iterator[None]:
    try:
        yield
    except SteerlineError as error:
        raise VLLMValidationError(str(error), parameter=KEY) from None
