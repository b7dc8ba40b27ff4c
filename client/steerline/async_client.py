"""The SDK's methods. `Client` offers the same ones without `await`."""

import asyncio
import os
from collections.abc import AsyncGenerator, Hashable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from steerline import calibration, wire
from steerline.calibration import Calibration
from steerline.connection import RETRY_SECONDS, Connection
from steerline.fields import capture_fields, check_sets, generate_fields, score_fields, sweep_fields
from steerline.folders import Fill, write_folders, write_on_server, write_shards
from steerline.job import Job, Kind, Method, OnProgress, check_prompts
from steerline.local_server import LocalServer
from steerline.records import Info, Tokens
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.generating import Monitor, Sampling, Token
from steerline_data.labels import Labels, label_table
from steerline_data.layers import LayerSpec
from steerline_data.prompt import PromptLike, check_choices, listed
from steerline_data.reading import Reading
from steerline_data.results import Results, load, to_frame
from steerline_data.steer import Steer
from steerline_data.vectors import Vectors

if TYPE_CHECKING:
    import polars as pl

Prompts = Iterable[PromptLike]
VectorSets = Vectors | Sequence[Vectors] | None
Folder = str | os.PathLike[str]


class AsyncClient:
    """A served model. Make it inside a running event loop. docs/python.md describes the arguments.

    Wherever they appear, `labels` are columns to carry into the output, one value for each prompt, and
    `progress(done, total)` is told how many prompts are finished.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls_ca: Folder | None = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        self.address = address
        self._connection = Connection(address, token, tls_ca, retry_seconds)
        self._fill: Fill = write_shards
        self._server: LocalServer | None = None

    @classmethod
    async def launch(
        cls, model: Folder, *, dtype: str | None = None, device: str | None = None, engine: str | None = None
    ) -> Self:
        """Serves `model` from a subprocess, which ends when this client closes or this process dies."""
        server = LocalServer({"model": os.fspath(model), "dtype": dtype, "device": device, "engine": engine})
        try:
            client = cls(await asyncio.to_thread(server.wait_until_ready))
        except BaseException:
            server.stop()
            raise
        client._server, client._connection.may_return = server, False
        return client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.close()
        if self._server:
            self._server.stop()

    async def info(self) -> Info:
        return wire.info_from_wire(await self._connection.unary("Info", pb.InfoRequest()))

    async def tokenize(
        self, prompts: Prompts, choices: Sequence[str] = (), *, window: int | None = None, pieces: bool = False
    ) -> list[Tokens]:
        """Checks the prompts and counts their tokens. With `pieces`, returns the tokens too."""
        job = await self._job("Tokenize", prompts)
        job.fields = {"choices": check_choices(choices), "window": window}
        return [tokens async for _, tokens in job.tokenize(pieces)]

    async def score(
        self,
        prompts: Prompts,
        choices: Sequence[str] = (),
        *,
        values: Sequence[float] = (),
        steers: Sequence[Steer] = (),
        vectors: VectorSets = None,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> "pl.DataFrame":
        """The probability of each choice after each prompt."""
        job = await self._job("Score", prompts, vectors, labels, progress)
        job.fields = score_fields(job.info, choices, values, steers)
        return to_frame((await job.collect())["score"])

    async def sweep(
        self,
        prompts: Prompts,
        choices: Sequence[str],
        vectors: Vectors | Sequence[str],
        *,
        alphas: Sequence[float],
        layers: LayerSpec = "all",
        op: str = "add",
        scale: str = "absolute",
        positions: str = "all",
        values: Sequence[float] = (),
        logprobs: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> "pl.DataFrame":
        """Scores under each vector, layer and alpha, and unsteered. `vectors` is a set, or names the server knows."""
        job = await self._job("Sweep", prompts, vectors if isinstance(vectors, Vectors) else None, labels, progress)
        job.fields = sweep_fields(job.info, choices, values, vectors, alphas, layers, op, scale, positions, logprobs)
        return to_frame((await job.collect())["sweep"])

    async def capture(
        self,
        prompts: Prompts,
        *,
        layers: LayerSpec = "all",
        positions: str | None = None,
        pool: str | None = None,
        window: int | None = None,
        project: Sequence[str] = (),
        steers: Sequence[Steer] = (),
        vectors: VectorSets = None,
        choices: Sequence[str] = (),
        values: Sequence[float] = (),
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> Results:
        """Hidden states, in memory: by default each prompt's last token at every layer."""
        job = await self._job("Capture", prompts, vectors, labels, progress)
        job.fields = capture_fields(
            job.info, Reading(layers, positions, pool, project, window), steers, choices, values
        )
        tables = await job.collect()
        manifest = job.manifest("dump").model_copy(update={"complete": True})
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
        project: Sequence[str] = (),
        steers: Sequence[Steer] = (),
        vectors: VectorSets = None,
        choices: Sequence[str] = (),
        values: Sequence[float] = (),
        scores_out: Folder | None = None,
        skip_too_long: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> Results:
        """`capture` into a folder, resuming if it was interrupted. The same pass's scores go to `scores_out`."""
        folders: dict[Kind, Folder] = {"dump": out}
        job = await self._job("Capture", prompts, vectors, labels, progress)
        job.fields = capture_fields(
            job.info, Reading(layers, positions, pool, project, window), steers, choices, values
        )
        if scores_out is not None:
            if not job.fields["choices"] and not all(prompt.choices for prompt in job.prompts):
                raise SteerlineError("scores_out needs choices")
            if Path(out).resolve() in (Path(scores_out).resolve(), *Path(scores_out).resolve().parents):
                raise SteerlineError("scores_out must be a folder outside the dump's")
            folders["score"] = scores_out
        elif job.fields["choices"]:
            raise SteerlineError("choices need scores_out, a folder for their scores")
        else:
            job.drop_choices()
        await job.check_lengths(skip_too_long)
        await write_folders(job, folders, self._fill)
        return load(out)

    async def dump_scores(
        self,
        prompts: Prompts,
        choices: Sequence[str],
        out: Folder,
        *,
        values: Sequence[float] = (),
        steers: Sequence[Steer] = (),
        vectors: VectorSets = None,
        skip_too_long: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> Results:
        """`score` into a folder, resuming if it was interrupted."""
        job = await self._job("Score", prompts, vectors, labels, progress)
        job.fields = score_fields(job.info, choices, values, steers)
        await job.check_lengths(skip_too_long)
        await write_folders(job, {"score": out}, self._fill)
        return load(out)

    async def dump_sweep(
        self,
        prompts: Prompts,
        choices: Sequence[str],
        vectors: Vectors | Sequence[str],
        out: Folder,
        *,
        alphas: Sequence[float],
        layers: LayerSpec = "all",
        op: str = "add",
        scale: str = "absolute",
        positions: str = "all",
        values: Sequence[float] = (),
        logprobs: bool = False,
        skip_too_long: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> Results:
        """`sweep` into a folder, resuming if it was interrupted."""
        job = await self._job("Sweep", prompts, vectors if isinstance(vectors, Vectors) else None, labels, progress)
        job.fields = sweep_fields(job.info, choices, values, vectors, alphas, layers, op, scale, positions, logprobs)
        await job.check_lengths(skip_too_long)
        await write_folders(job, {"sweep": out}, self._fill)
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
        project: Sequence[str] = (),
        steers: Sequence[Steer] = (),
        vectors: VectorSets = None,
        skip_too_long: bool = False,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> None:
        """`dump` into the folder `name` under the server's --data-dir. No activation crosses the network."""
        job = await self._job("Capture", prompts, vectors, labels, progress)
        job.fields = capture_fields(job.info, Reading(layers, positions, pool, project, window), steers)
        job.drop_choices()
        await job.check_lengths(skip_too_long)
        await write_on_server(job, name)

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
    ) -> AsyncGenerator[Token]:
        """Streams the prompt's continuation. The last token has a `finish_reason`; closing early cancels the rest."""
        sampling = Sampling(max_tokens, temperature, top_p, top_k, seed, stop, logprobs, ignore_eos)
        job = await self._job("Generate", [prompt], vectors)
        job.drop_choices()
        job.fields = generate_fields(job.info, sampling, steers, monitors)
        request = job.request(prompt=wire.prompt_to_wire(job.prompts[0], job.info.layers))
        async with aclosing(job.stream("Generate", lambda: request)) as replies:
            async for reply in replies:
                yield wire.token_from_wire(reply)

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
        progress: OnProgress | None = None,
    ) -> Calibration:
        """Sets the monitor's `above` so that at most `false_alarm_rate` of negative texts trip it, at any position.

        Use the kind of text, and the `positions`, that will be monitored. Texts of one group stay in the same half.
        """
        checked = check_prompts(prompts)
        labels, held_out = calibration.split(checked, positive, groups, false_alarm_rate, seed)
        asked: dict[str, Any] = {"layers": monitor.layer, "positions": positions, "project": [monitor.vector]}
        bare = [replace(prompt, choices=(), values=()) for prompt in checked]
        readings = await self.capture(bare, **asked, vectors=vectors, progress=progress)
        scores = readings.scan().select("row", "projection").group_by("row").max().sort("row").collect()["projection"]
        return calibration.calibrate(monitor, scores.to_numpy(), labels, held_out, false_alarm_rate)

    async def _job(
        self,
        method: Method,
        prompts: Prompts,
        vectors: VectorSets = None,
        labels: Labels | None = None,
        progress: OnProgress | None = None,
    ) -> Job:
        checked = check_prompts(prompts)
        sets = (vectors,) if isinstance(vectors, Vectors) else listed(vectors or (), Vectors, "vectors", "Vectors")
        table = label_table(labels, len(checked))
        info = await self.info()
        check_sets(info, sets)
        return Job(self._connection, info, method, checked, sets, table, progress)
