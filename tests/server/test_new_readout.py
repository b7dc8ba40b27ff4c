"""A readout that the source has never heard of runs through the scheduler, the cache and the planner, on both paths.

It is the example of CONTRIBUTING.md's "Adding a readout": the norm of the last token's state, under every case.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

import steerline as sl
from steerline_data.sites import Site
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.outputs import Output
from steerline_server.engines.readouts.base import CaseResult, Readout
from steerline_server.engines.torch.readouts.batch import READERS
from steerline_server.engines.torch.readouts.reader import Reader
from steerline_server.scheduling.chunks import Usage
from support.in_process import InProcess
from support.reference import Reference


@dataclass(frozen=True)
class StateNorm(Readout):
    site: Site
    position: int

    def sites_read(self, layers):
        return (self.site,)

    @property
    def positions_read(self):
        return (self.position,)

    @property
    def case_bytes(self):
        return 4


@dataclass(frozen=True)
class Norms(CaseResult):
    values: np.ndarray  # [cases]

    def is_finite(self):
        return bool(np.isfinite(self.values).all())

    @property
    def message_bytes(self):
        return self.values.nbytes

    def of_cases(self, run):
        return Norms(self.values[run])

    @classmethod
    def joined(cls, results):
        return cls(np.concatenate([result.values for result in results]))


class StateNormReader(Reader):
    def __init__(self, wanted, forward):
        self._norms = [None] * len(wanted)
        for number, asked in enumerate(wanted):
            forward.read(asked.readout.site, asked.rows[:, 0, 0], partial(self._take, number))

    def _take(self, number, states):
        self._norms[number] = torch.linalg.vector_norm(states.float(), dim=1)

    def results(self, final_states):
        return [Norms(norms.cpu().numpy()) for norms in self._norms]


@pytest.mark.parametrize(("architecture", "path"), [("llama", "shared"), ("bloom", "plain")])
def test_a_new_readout_needs_only_its_class_and_its_reader(architecture, path, tiny_model, vectors, monkeypatch):
    monkeypatch.setitem(READERS, StateNorm, StateNormReader)
    served = InProcess(tiny_model(architecture), vectors)
    reference = Reference(tiny_model(architecture))
    assert served.info.path == path
    prompt = list(range(2, 22))
    cases = [[], *([sl.Steer("a", [layer], positions="-3:")] for layer in range(4))]
    case_list = CaseList(map(served.case, cases))
    served.run([served.item(prompt, choices=[[9]])])  # so that the shared path finds the prompt in its pool

    for site in (Site(2), Site(2, "resid_pre")):
        item = Item(tuple(prompt), case_list, (StateNorm(site, len(prompt) - 1),))
        halves = [item.with_cases(slice(0, 2)), item.with_cases(slice(2, None))]

        async def work(scheduler, halves=halves):
            return [output async for outputs in scheduler.run(halves, Usage()) for output in outputs]

        norms = Output.joined(served.scheduled(work)).of(Norms).values
        states = [reference.states(prompt, steers, vectors, site.component)[site.layer, -1] for steers in cases]
        np.testing.assert_allclose(norms, np.linalg.norm(states, axis=1), rtol=1e-4)
