"""The real engine under the real scheduler, without a server around them, for tests that need many models."""

import asyncio
from contextlib import aclosing

import numpy as np

from steerline_data.sites import Site
from steerline_server.engines.checkpoint import find_checkpoint
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.edits.from_steers import make_case
from steerline_server.engines.edits.vector_resolver import VectorResolver
from steerline_server.engines.generation import Generation, Sample
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.readouts.states import Activations, States
from steerline_server.engines.torch.engine import TorchEngine
from steerline_server.limits import Limits
from steerline_server.scheduling.chunks import Usage
from steerline_server.scheduling.scheduler import Scheduler


class InProcess:
    def __init__(self, folder, vectors, dtype="float32", device=None, limits=None, **budgets):
        self.engine = TorchEngine(find_checkpoint(str(folder)), dtype, device, **budgets)
        self.info, self.vectors, self.limits = self.engine.info, vectors, limits or Limits()
        self.sets = []  # in place of `vectors`, where there are several
        self.work = 0  # of the latest call

    def case(self, steers):
        return make_case(steers, VectorResolver(self.info, self.sets or [self.vectors]), 99)

    def item(self, prompt, cases=((),), choices=(), layers=(), positions=None, site="resid_post"):
        readouts = []
        if choices:
            readouts.append(Choices(tuple(map(tuple, choices))))
        if layers:
            sites = tuple(Site(layer, site) for layer in layers)
            readouts.append(States(sites, positions or range(len(prompt)), Activations(self.info.width(sites[0]))))
        return Item(tuple(prompt), CaseList([self.case(steers) for steers in cases]), tuple(readouts))

    def run(self, items, pause=lambda: None):
        outputs, self.work = self.engine.run(items, pause)
        return outputs

    def generation(self, prompt, steers=(), count=12, **settings):
        return Generation(tuple(prompt), self.case(steers), Sample(logprobs=0, **settings), count)

    def generate(self, generations):
        """All at once."""

        async def one(scheduler, generation, usage):
            async with aclosing(scheduler.generate(generation, usage)) as tokens:
                return [token async for token in tokens]

        usages = [Usage() for _ in generations]
        made = self.scheduled(
            lambda scheduler: asyncio.gather(*map(one, [scheduler] * len(usages), generations, usages))
        )
        self.work = sum(usage.computed_tokens for usage in usages)
        return made

    def scheduled(self, work):
        async def main():
            scheduler = Scheduler(self.engine, self.limits)
            try:
                return await asyncio.wait_for(work(scheduler), 120)
            finally:
                await asyncio.to_thread(scheduler.close)

        return asyncio.run(main())


def reference_logprobs(reference, prompt, choices, steers, vectors):
    """For choices that are lists of ids."""
    runs = (reference.run([*prompt, *choice[:-1]], len(prompt), steers, vectors)[1] for choice in choices)
    return np.array([run[len(prompt) - 1 :][range(len(c)), c].sum() for run, c in zip(runs, choices, strict=True)])


def assert_greedy(reference, prompt, steers, vectors, tokens):
    """One uncached pass over the whole text: each token must be the top one after those before it."""
    ids = [token.id for token in tokens]
    logprobs = reference.run([*prompt, *ids[:-1]], len(prompt), steers, vectors)[1][len(prompt) - 1 :]
    assert ids == logprobs.argmax(-1).tolist()
    np.testing.assert_allclose([token.logprob for token in tokens], logprobs.max(-1), atol=1e-3, rtol=0)
