"""Hidden states, and what is made of them."""

import asyncio
from collections.abc import Hashable, Iterable, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from steerline import calibration, extraction, wire
from steerline.calibration import Calibration
from steerline.fitted import Fitted
from steerline.methods.common import Folder, Methods, corpus_of
from steerline.runner import checks, sinks
from steerline.runner.runner import VectorSets
from steerline.runner.source import Prompts, Source
from steerline.runner.start_token import clear_of_the_sink
from steerline.runner.task import OnProgress
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.generating import Monitor
from steerline_data.labels import Labels
from steerline_data.layers import LayerSpec, parse_layers
from steerline_data.positions import parse_positions
from steerline_data.prompt import PromptLike, listed
from steerline_data.sae import Sae
from steerline_data.sites import DEFAULT_SITE, HeadSpec
from steerline_data.specs import (
    CaptureSpec,
    TemplateOptions,
    check_lens,
)
from steerline_data.steer import Steer
from steerline_data.store.manifest import Kind
from steerline_data.store.results import Results, load, to_frame
from steerline_data.vectors import Vectors

if TYPE_CHECKING:
    import polars as pl


class StateMethods(Methods):
    async def capture(
        self,
        prompts: Prompts,
        *,
        layers: LayerSpec = "all",
        positions: str | None = None,
        pool: str | None = None,
        window: int | None = None,
        site: str = DEFAULT_SITE,
        heads: HeadSpec = (),
        project: Sequence[str] = (),
        lens: int | None = None,
        encode: Sae | str | None = None,
        steers: Sequence[Steer] = (),
        vectors: VectorSets = None,
        choices: Sequence[str] = (),
        values: Sequence[float] = (),
        template_options: TemplateOptions = None,
        bos: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> Results:
        """Hidden states, in memory: by default each prompt's last token at every layer."""
        spec = CaptureSpec(
            layers,
            positions,
            pool,
            project,
            window,
            site=site,
            heads=heads,
            lens=lens,
            encode=encode,
            steers=steers,
            choices=choices,
            values=values,
            template_options=template_options,
            bos=bos,
        )
        task = await self.runner.task(spec, (await corpus_of(prompts, labels)).first, vectors, progress)
        tables = await sinks.to_memory(task)
        manifest = task.manifest("dump").model_copy(update={"complete": True})
        return Results(manifest, tables["dump"], to_frame(tables["score"]) if "score" in tables else None)

    async def dump(
        self,
        prompts: Prompts,
        out: Folder,
        *,
        layers: LayerSpec = "all",
        positions: str | None = None,
        pool: str | None = None,
        window: int | None = None,
        site: str = DEFAULT_SITE,
        heads: HeadSpec = (),
        project: Sequence[str] = (),
        lens: int | None = None,
        encode: Sae | str | None = None,
        steers: Sequence[Steer] = (),
        vectors: VectorSets = None,
        choices: Sequence[str] = (),
        values: Sequence[float] = (),
        scores_out: Folder | None = None,
        skip_too_long: bool = False,
        template_options: TemplateOptions = None,
        bos: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> Results:
        """`capture` into a folder, resuming if it was interrupted. The same pass's scores go to `scores_out`."""
        spec = CaptureSpec(
            layers,
            positions,
            pool,
            project,
            window,
            site=site,
            heads=heads,
            lens=lens,
            encode=encode,
            steers=steers,
            choices=choices,
            values=values,
            template_options=template_options,
            bos=bos,
        )
        corpus = await corpus_of(prompts, labels, out, scored=scores_out is not None)
        folders: dict[Kind, Path] = {"dump": Path(out)}
        if scores_out is not None:
            if not spec.choices and not all(prompt.choices for prompt in corpus.first.prompts.values()):
                raise SteerlineError("scores_out needs choices")
            if Path(out).resolve() in (Path(scores_out).resolve(), *Path(scores_out).resolve().parents):
                raise SteerlineError("scores_out must be a folder outside the dump's")
            folders["score"] = Path(scores_out)
        elif spec.choices:
            raise SteerlineError("choices need scores_out, a folder for their scores")
        await self.runner.to_folders(spec, corpus, folders, vectors, progress, skip_too_long)
        return load(out)

    async def dump_on_server(
        self,
        prompts: Prompts,
        name: str,
        *,
        layers: LayerSpec = "all",
        positions: str | None = None,
        pool: str | None = None,
        window: int | None = None,
        site: str = DEFAULT_SITE,
        heads: HeadSpec = (),
        project: Sequence[str] = (),
        lens: int | None = None,
        encode: Sae | str | None = None,
        steers: Sequence[Steer] = (),
        vectors: VectorSets = None,
        skip_too_long: bool = False,
        template_options: TemplateOptions = None,
        bos: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> None:
        """`dump` into the folder `name` under the server's --data-dir. No activation crosses the network."""
        spec = CaptureSpec(
            layers,
            positions,
            pool,
            project,
            window,
            site=site,
            heads=heads,
            lens=lens,
            encode=encode,
            steers=steers,
            template_options=template_options,
            bos=bos,
        )
        source = (await corpus_of(prompts, labels, scored=False)).first
        await sinks.to_server(await self.runner.checked_task(spec, source, vectors, progress, skip_too_long), name)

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
        """The mean difference between two sides' states, with its held-out accuracy. Give both sides, or pairs.

        If any text would be read at position 0, all of them are led by the model's start token.
        """
        contrast = extraction.Contrast.of(positive, negative)
        checks.check_padding(await self.runner.info(), contrast.unmasked)
        asked = CaptureSpec(layers, positions, pool, site=site, template_options=template_options, bos=bos)
        reading = await clear_of_the_sink(self.runner, asked, contrast.prompts)
        results = await self.capture(contrast.prompts, **vars(reading), progress=progress)
        fitted = await asyncio.to_thread(contrast.fitted, results, name, unit)
        fitted.warn_of_chance()
        return fitted

    async def lens(
        self, vectors: Vectors | Sequence[str], tokens: int = 10, *, layers: LayerSpec = "all"
    ) -> "pl.DataFrame":
        """The tokens that each vector promotes, at each layer. `vectors` is a set, or names that the server knows."""
        sets, chosen = [vectors] if isinstance(vectors, Vectors) else [], parse_layers(layers)
        for one in sets:
            checks.check_model(await self.runner.info(), one)
        request = pb.LensRequest(
            vectors=list(vectors) if sets else listed(vectors, str, "vectors", "names, or a Vectors"),
            layers=() if chosen == "all" else chosen,
            tokens=check_lens(tokens),
            vector_sets=[one.hash for one in sets],
        )

        async def attempt() -> list[pa.Table]:
            async with aclosing(self.runner.connection.stream("Lens", lambda: request, sets)) as replies:
                return [wire.table_from_wire(reply.arrow) async for reply in replies if reply.arrow]

        return to_frame(pa.concat_tables(await self.runner.connection.retry(attempt)))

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
        source = Source.of(prompts)
        if source.empty:
            raise SteerlineError("calibrate needs a text in every row; leave the empty rows out, with their labels")
        checks.check_padding(await self.runner.info(), source.unmasked)
        checked = list(source.without_choices().prompts.values())
        labels, held_out = calibration.split(checked, positive, groups, false_alarm_rate, seed)
        asked: dict[str, Any] = {"layers": monitor.layer, "positions": positions, "project": [monitor.vector]}
        asked |= {"site": monitor.site, "heads": monitor.heads}
        readings = await self.capture(
            checked, **asked, vectors=vectors, template_options=template_options, bos=bos, progress=progress
        )
        rows = readings.scan()
        if not parse_positions(positions).names_position_0:
            rows = calibration.without_the_sink(rows)
        texts = rows.select("row", "projection").sort("row").collect().group_by("row", maintain_order=True)
        lowest, highest = (ends["projection"].to_numpy() for ends in (texts.min(), texts.max()))
        return calibration.calibrate(monitor, lowest, highest, labels, held_out, false_alarm_rate)
