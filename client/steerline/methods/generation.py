"""Generation: one stream, or many texts in a table."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Unpack

from steerline.methods.common import Folder, GridVectors, Job, Methods, corpus_of, make_cases
from steerline.methods.options import (
    CompleteOptions,
    GenerateOptions,
    SamplingOptions,
    TextOptions,
    check_keywords,
    only,
)
from steerline.runner.block import PromptBlock, Prompts
from steerline.runner.given import is_batch
from steerline.runner.runner import VectorSets
from steerline_data.errors import SteerlineError
from steerline_data.generating import Monitor, Sampling, Token
from steerline_data.prompt import PromptLike
from steerline_data.specs import GenerateSpec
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
        logprobs: int | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncGenerator[Token]:
        """Streams the prompt's continuation. The last token has a `finish_reason`; closing early cancels the rest.

        With `n`, the tokens of several samples come mixed, and each says which `sample` it belongs to.
        """
        check_keywords("generate", options, GenerateOptions)
        sampling = Sampling(logprobs=logprobs, **only(SamplingOptions, options))
        spec = GenerateSpec(sampling, steers, monitors, **only(TextOptions, options))
        block = PromptBlock.of(prompt if is_batch(prompt) else [prompt])
        if len(block) > 1:
            raise SteerlineError(f"generate continues one prompt, and this is a batch of {len(block)}; use complete")
        task = await self.runner.task(spec, block.without_choices(), vectors)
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
        out: Folder | None = None,
        **options: Unpack[CompleteOptions],
    ) -> "pl.DataFrame":
        """Returns each prompt's continuation: under `steers`, or else under the baseline and each of the cases."""
        check_keywords("complete", options, CompleteOptions)
        cases, sets = make_cases(vectors, options)
        sampling = Sampling(**only(SamplingOptions, options))
        spec = GenerateSpec(sampling, steers, monitors, cases, **only(TextOptions, options))
        corpus = await corpus_of(prompts, options, out, scored=False)
        return await Job(self.runner, spec, corpus, sets, options).to_frame("generate", out)
