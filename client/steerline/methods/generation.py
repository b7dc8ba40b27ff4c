"""Generation: one stream, or many texts in a table."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Unpack

from steerline.methods.common import CaseOptions, Folder, GridVectors, Methods, corpus_of, make_cases
from steerline.runner.given import is_batch
from steerline.runner.runner import VectorSets
from steerline.runner.source import Prompts, Source
from steerline.runner.task import OnProgress
from steerline_data.errors import SteerlineError
from steerline_data.generating import Monitor, Sampling, Token
from steerline_data.labels import Labels
from steerline_data.prompt import PromptLike
from steerline_data.specs import GenerateSpec, TemplateOptions
from steerline_data.steer import Steer

if TYPE_CHECKING:
    import polars as pl


class GenerationMethods(Methods):
    async def generate(
        self,
        prompt: PromptLike,
        *,
        steers: Sequence[Steer] = (),
        monitors: Sequence[Monitor] = (),
        vectors: VectorSets = None,
        max_tokens: int = 16,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        ignore_eos: bool = False,
        n: int = 1,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        template_options: TemplateOptions = None,
        bos: bool = False,
    ) -> AsyncGenerator[Token]:
        """Streams the prompt's continuation. The last token has a `finish_reason`; closing early cancels the rest.

        With `n`, the tokens of several samples come mixed, and each says which `sample` it belongs to.
        """
        sampling = Sampling(
            max_tokens,
            temperature,
            top_p,
            top_k,
            seed,
            stop,
            logprobs,
            ignore_eos,
            n=n,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
        )
        spec = GenerateSpec(sampling, steers, monitors, template_options=template_options, bos=bos)
        source = Source.of(prompt if is_batch(prompt) else [prompt])
        if len(source) > 1:
            raise SteerlineError(f"generate continues one prompt, and this is a batch of {len(source)}; use complete")
        task = await self.runner.task(spec, source.without_choices(), vectors)
        async with aclosing(task.generate(0, spec.steers)) as tokens:
            async for token in tokens:
                yield token

    async def complete(
        self,
        prompts: Prompts,
        *,
        steers: Sequence[Steer] = (),
        monitors: Sequence[Monitor] = (),
        vectors: GridVectors = None,
        max_tokens: int = 16,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        n: int = 1,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        out: Folder | None = None,
        skip_too_long: bool = False,
        template_options: TemplateOptions = None,
        bos: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
        **cases: Unpack[CaseOptions],
    ) -> "pl.DataFrame":
        """Each prompt's continuation: under `steers`, or else under the baseline and each of the cases."""
        made, sets = make_cases(vectors, cases)
        sampling = Sampling(
            max_tokens,
            temperature,
            top_p,
            top_k,
            seed,
            stop,
            None,
            ignore_eos,
            n=n,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
        )
        spec = GenerateSpec(sampling, steers, monitors, made, template_options=template_options, bos=bos)
        corpus = await corpus_of(prompts, labels, out, scored=False)
        return await self._frame("generate", spec, corpus, sets, progress, out, skip_too_long)
