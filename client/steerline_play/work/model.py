"""The served model: how it was reached, and what it can do."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import steerline as sl
from steerline_play.work.library import DEFAULT_SITE

_RETRY_SECONDS = 5  # someone is watching, and can ask again


@dataclass(frozen=True)
class ModelLocation:
    """Either a `model` to launch with these `options` of `sl.launch`, or the addresses of running `servers`."""

    model: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    servers: Sequence[str] = ()


@dataclass(frozen=True)
class Lacks:
    """For each thing that the page offers, why this model cannot do it, or else ""."""

    chat: str
    trait: str
    cost: str
    lens: str
    attention: str
    patching: str

    @classmethod
    def of(cls, info: sl.Info) -> "Lacks":
        def unless(is_present: bool, reason: str) -> str:
            return "" if is_present else reason

        engine = f"the {info.engine} engine"
        return cls(
            chat=unless(info.has_chat_template, "This model has no chat template, so it continues a text."),
            trait=unless(info.has_chat_template, "The search for a trait needs a chat model. Give examples instead."),
            cost=unless("kl" in info.readouts, f"There is no cost, since {engine} gives no KL for this model."),
            lens=unless("lens" in info.readouts, f"There is no lens for this model on {engine}."),
            attention=unless("attention" in info.readouts, f"This model's attention cannot be read on {engine}."),
            patching=unless("patch" in info.operators, f"This model cannot be patched on {engine}."),
        )


class Model:
    """What all tabs share of the server."""

    def __init__(self, client: sl.AsyncClient, info: sl.Info, location: ModelLocation) -> None:
        self._client = client
        self.info = info
        self.location = location
        self.lacks = Lacks.of(info)

    async def client(self) -> sl.AsyncClient:
        """Returns the client, unless another model has taken the server's address since the page started."""
        now = await self._client.info()
        if now.fingerprint != self.info.fingerprint:
            raise sl.SteerlineError(
                f"the server has changed, and now runs {now.model} in {now.dtype}; start `steerline play` again"
            )
        return self._client

    def is_made_for_it(self, vectors: sl.Vectors) -> bool:
        """Tells whether the set's record of its model, if it has one, allows this one. It needs no server."""
        try:
            vectors.check_made_for(self.info.model, self.info.architecture, self.info.layers)
        except sl.SteerlineError:
            return False
        return True

    async def check_fits(self, vectors: sl.Vectors) -> None:
        """Refuses a set of one that is of another model, width or depth, by having the server steer a token with it."""
        [name] = vectors
        steer = sl.Steer(name, vectors.layers(name)[0], site=vectors.site or DEFAULT_SITE)
        client = await self.client()
        async for _ in client.generate("Hello", steers=[steer], vectors=vectors, max_tokens=1):
            pass


@asynccontextmanager
async def open_model(location: ModelLocation) -> AsyncIterator[Model]:
    if location.model:
        client = await sl.AsyncClient.launch(location.model, **location.options)
    else:
        client = sl.AsyncClient(location.servers, retry_seconds=_RETRY_SECONDS)
    async with client:
        await client.tokenize(["Hello"])  # which refuses a server of another version
        yield Model(client, await client.info(), location)
