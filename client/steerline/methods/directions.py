"""Directions among hidden states: finding one, reading it as tokens, and setting a monitor's threshold on it."""

import asyncio
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from steerline import calibration, extraction
from steerline.calibration import Calibration
from steerline.fitted import Fitted
from steerline.methods.common import Methods
from steerline.methods.lens import lens_table
from steerline.runner import checks, sinks
from steerline.runner.block import PromptBlock, Prompts
from steerline.runner.runner import VectorSets
from steerline.runner.start_token import task_clear_of_the_sink
from steerline.runner.task import OnProgress
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.generating import Monitor
from steerline_data.layers import LayerSpec, parse_layers
from steerline_data.positions import parse_positions
from steerline_data.prompt import PromptLike
from steerline_data.sites import DEFAULT_SITE
from steerline_data.specs import CaptureSpec, TemplateOptions, check_lens
from steerline_data.store.results import to_frame
from steerline_data.validation import listed
from steerline_data.vectors import Vectors

if TYPE_CHECKING:
    import polars as pl


class DirectionMethods(Methods):
    async def extract(
        self,
        positive: Prompts | Iterable[Sequence[PromptLike]],
        negative: Prompts | None = None,
        *,
        name: str = "direction",
        unit: bool = False,
        layers: LayerSpec = "all",
        positions: str | None = None,
        pool: str | None = None,
        site: str = DEFAULT_SITE,
        template_options: TemplateOptions = None,
        bos: bool = False,
        progress: OnProgress | None = None,
    ) -> Fitted:
        """Returns the mean difference between two sides' states, with its held-out accuracy. Give both sides, or pairs.

        If any text would be read at position 0, all of them are led by the model's start token.
        """
        contrast = extraction.Contrast.of(positive, negative)
        checks.check_padding(await self.runner.info(), contrast.unmasked)
        asked = CaptureSpec(layers, positions, pool, site=site, template_options=template_options, bos=bos)
        task = await task_clear_of_the_sink(self.runner, asked, contrast.prompts)
        states = await sinks.to_states(replace(task, progress=progress))
        fitted = await asyncio.to_thread(contrast.fitted, states, name, unit)
        fitted.warn_of_chance()
        return fitted

    async def lens(
        self, vectors: Vectors | Sequence[str], tokens: int = 10, *, layers: LayerSpec = "all"
    ) -> "pl.DataFrame":
        """Returns the tokens that each vector promotes, by layer. `vectors` is a set, or names that the server has."""
        parsed_layers = parse_layers(layers)
        if isinstance(vectors, Vectors):
            checks.check_model(await self.runner.info(), vectors)
            names = tuple(vectors)
            sets = [vectors]
        else:
            names = listed(vectors, str, "vectors", "names, or a Vectors")
            sets = []
        request = pb.LensRequest(
            vectors=names,
            layers=() if parsed_layers == "all" else parsed_layers,
            tokens=check_lens(tokens),
            vector_sets=[vector_set.hash for vector_set in sets],
        )
        return to_frame(await lens_table(self.runner.connection, request, sets))

    async def calibrate(
        self,
        prompts: Prompts,
        positive: Iterable[bool],
        monitor: Monitor,
        *,
        positions: str,
        false_alarm_rate: float = 0.05,
        vectors: VectorSets = None,
        groups: Iterable[Hashable] | None = None,
        seed: int = 0,
        template_options: TemplateOptions = None,
        bos: bool = False,
        progress: OnProgress | None = None,
    ) -> Calibration:
        """Sets the monitor's `above` so that at most `false_alarm_rate` of negative texts trip it, at any position.

        Use the kind of text, and the `positions`, that will be monitored. Texts of one group stay in the same half.
        """
        block = PromptBlock.of(prompts)
        if block.empty:
            raise SteerlineError("calibrate needs a text in every row; leave the empty rows out, with their labels")
        checks.check_padding(await self.runner.info(), block.unmasked)
        texts = list(block.without_choices().prompts.values())
        labels, held_out = calibration.split(texts, positive, groups, false_alarm_rate, seed)
        states = CaptureSpec(positions=positions, template_options=template_options, bos=bos)
        spec = calibration.capture_for(monitor, states)
        task = await self.runner.task(spec, PromptBlock.of(texts), vectors, progress)
        checks.check_monitored_feature(task.info, task.sets, monitor)
        counted = await checks.count_tokens(task)
        captured = await sinks.to_states(counted.task)
        readings = captured.scan().select("row", "position", reading=calibration.reading_of(monitor))
        if not parse_positions(positions).names_position_0:
            readings = calibration.without_the_sink(readings)
        by_text = readings.select("row", "reading").sort("row").collect().group_by("row", maintain_order=True)
        lowest = by_text.min()["reading"].to_numpy()  # [texts]
        highest = by_text.max()["reading"].to_numpy()
        return calibration.calibrate(monitor, lowest, highest, labels, held_out, false_alarm_rate)
