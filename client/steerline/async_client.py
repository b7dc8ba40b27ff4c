"""The asynchronous client. `Client` offers the same methods without `await`."""

import asyncio
import os
from collections.abc import Sequence
from typing import Self

from steerline.connection import RETRY_SECONDS, Addresses, Connection
from steerline.local_server import LocalServer
from steerline.methods.circuits import CircuitMethods
from steerline.methods.common import Folder
from steerline.methods.directions import DirectionMethods
from steerline.methods.features import FeatureMethods
from steerline.methods.generation import GenerationMethods
from steerline.methods.heads import HeadMethods
from steerline.methods.judging import JudgingMethods
from steerline.methods.patching import PatchMethods
from steerline.methods.scores import ScoreMethods
from steerline.methods.states import StateMethods
from steerline.methods.training import TrainingMethods
from steerline.methods.tuning import TuningMethods
from steerline.records import Info, Tokens
from steerline.runner import checks
from steerline.runner.block import PromptBlock, Prompts
from steerline.runner.runner import Runner
from steerline_data.specs import TemplateOptions, TokenizeSpec


class AsyncClient(
    ScoreMethods,
    PatchMethods,
    HeadMethods,
    StateMethods,
    DirectionMethods,
    FeatureMethods,
    GenerationMethods,
    TrainingMethods,
    JudgingMethods,
    TuningMethods,
    CircuitMethods,
):
    """A served model. Make it inside a running event loop. docs/python.md describes the arguments.

    Wherever they appear, `labels` are columns to carry into the output, one value for each prompt, and
    `progress(done, total)` is told how many prompts are finished. With `out`, the rows go to that folder, and the same
    call resumes it. `steerline.methods.options` lists the keywords that `**options` stands for.
    """

    def __init__(
        self,
        address: Addresses = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls_ca: Folder | None = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        self.address = address
        self.token = token
        self.runner = Runner(Connection(address, token, tls_ca, retry_seconds))
        self._server: LocalServer | None = None

    @classmethod
    async def launch(
        cls,
        model: Folder,
        *,
        dtype: str | None = None,
        device: str | None = None,
        engine: str | None = None,
        revision: str | None = None,
    ) -> Self:
        """Serves `model` from a subprocess, which ends when this client closes or this process dies."""
        server = LocalServer(
            {"model": os.fspath(model), "dtype": dtype, "device": device, "engine": engine, "revision": revision}
        )
        try:
            address = await asyncio.to_thread(server.wait_until_ready)
            client = cls(address, token=server.token)
        except BaseException:
            server.stop()
            raise
        client._server = server
        client.runner.connection.may_return = False  # nobody would start it again
        return client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.runner.connection.close()
        if self._server:
            self._server.stop()

    async def info(self) -> Info:
        return await self.runner.info()

    async def tokenize(
        self,
        prompts: Prompts,
        choices: Sequence[str] = (),
        *,
        window: int | None = None,
        pieces: bool = False,
        template_options: TemplateOptions = None,
        bos: bool = False,
    ) -> list[Tokens]:
        """Checks the prompts and counts their tokens. With `pieces`, returns the tokens too."""
        spec = TokenizeSpec(choices=choices, window=window, pieces=pieces, template_options=template_options, bos=bos)
        task = await self.runner.task(spec, PromptBlock.of(prompts))
        return await checks.tokenize(task)
