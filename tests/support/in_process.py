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

_STEERS_PER_SITE = 99  # more than any test has
_TIMEOUT_SECONDS = 120


class InProcess:
    def __init__(self, folder, vectors, dtype="float32", device=None, limits=None, **budgets):
        self.engine = TorchEngine(find_checkpoint(str(folder)), dtype, device, **budgets)
        self.info = self.engine.info
        self.limits = limits or Limits()
        self.vectors = vectors
        self.sets = []  # vector sets and SAEs, which take the place of `vectors` if there are any
        self.work = 0  # how many tokens the latest call computed

    def case(self, steers):
        return make_case(steers, VectorResolver(self.info, self.sets or [self.vectors]), _STEERS_PER_SITE)

    def item(self, prompt, cases=((),), choices=(), layers=(), positions=None, site="resid_post"):
        """Returns an item that scores the `choices`, and reads the site at the `layers`. A case is a list of steers."""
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
        """Runs the generations all at once, and returns each one's tokens."""
        usages = [Usage() for _ in generations]

        async def read_one(scheduler, generation, usage):
            async with aclosing(scheduler.generate(generation, usage)) as tokens:
                return [token async for token in tokens]

        async def read_all(scheduler):
            pairs = zip(generations, usages, strict=True)
            return await asyncio.gather(*(read_one(scheduler, generation, usage) for generation, usage in pairs))

        tokens = self.scheduled(read_all)
        self.work = sum(usage.computed_tokens for usage in usages)
        return tokens

    def scheduled(self, work):
        """Awaits `work(scheduler)` with a scheduler of its own, and returns the result."""

        async def main():
            scheduler = Scheduler(self.engine, self.limits)
            try:
                return await asyncio.wait_for(work(scheduler), _TIMEOUT_SECONDS)
            finally:
                await asyncio.to_thread(scheduler.close)

        return asyncio.run(main())


def reference_logprobs(reference, prompt, choices, steers, vectors):
    """Returns each choice's logprob [choices], where the prompt and the choices are lists of ids."""
    totals = []
    for choice in choices:
        predictions = _predictions(reference, prompt, choice, steers, vectors)
        totals.append(predictions[range(len(choice)), choice].sum())
    return np.array(totals)


def assert_greedy(reference, prompt, steers, vectors, tokens):
    """Checks, by one uncached pass over the whole text, that each token is the likeliest after those before it."""
    ids = [token.id for token in tokens]
    predictions = _predictions(reference, prompt, ids, steers, vectors)
    assert ids == predictions.argmax(-1).tolist()
    np.testing.assert_allclose([token.logprob for token in tokens], predictions.max(-1), atol=1e-3, rtol=0)


def _predictions(reference, prompt, ending, steers, vectors):
    """Returns the logprobs [the ending's tokens, vocabulary] from which each token of the ending is drawn."""
    return reference.run([*prompt, *ending[:-1]], len(prompt), steers, vectors).logprobs[len(prompt) - 1 :]
