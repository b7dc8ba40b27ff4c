"""Computes `NextToken` on the shared path, for the decode steps of all generations in a batch at once."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from steerline_data.sites import Site
from steerline_server.engines.cache.pool_stream import PoolStream
from steerline_server.engines.generation import Generation, SampledToken
from steerline_server.engines.readouts.next_token import NextToken
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.readouts.reader import ForwardPass, Reader, Wanted
from steerline_server.engines.torch.readouts.sampler import Sampler
from steerline_server.engines.torch.readouts.sampling import DecodeStep, sample_tokens
from steerline_server.engines.torch.shared.decoder import Decoder
from steerline_server.engines.torch.shared.forward_pass import SharedPass
from steerline_server.engines.torch.shared.kv_pool import KVPool


class SamplingStream(PoolStream):
    """A generation on the shared path: its slots in the KV pool, and the sampler that it keeps between steps."""

    def __init__(self, generation: Generation, pool: KVPool, decoder: Decoder) -> None:
        super().__init__(generation, pool.cache, decoder.layers, pool.sliding_window)
        self.sampler = Sampler(generation)


class _Reading(NamedTuple):
    """Names one monitor's reading in one decode step."""

    step: int  # its place among the batch's decode steps
    monitor: int  # its place among that generation's monitors


class _Readings:
    """The monitors' readings, in the order in which the pass takes them.

    The pass's hooks refer to this, and not to the reader, which refers to the pass: a cycle would keep their tensors.
    """

    def __init__(self) -> None:
        self._names: list[_Reading] = []
        self._values: list[torch.Tensor] = []

    def take(self, names: list[_Reading], directions: torch.Tensor, states: torch.Tensor) -> None:
        """`directions` and `states` are [readings, the site's width]."""
        self._names += names
        self._values.append(torch.linalg.vecdot(states.float(), directions))

    def by_name(self) -> dict[_Reading, float]:
        if not self._names:
            return {}
        return dict(zip(self._names, torch.cat(self._values).tolist(), strict=True))


class NextTokenReader(Reader[NextToken]):
    def __init__(self, wanted: Sequence[Wanted[NextToken]], forward: ForwardPass) -> None:
        assert isinstance(forward, SharedPass)
        self._wanted = wanted
        self._forward = forward
        # A step's rows are [cases, sites, tokens]. It has one case and one token, and site 0 is the head's.
        self._final_places = forward.keep_final(np.array([step_wanted.rows[0, 0, 0] for step_wanted in wanted]))
        self._readings = _Readings()
        self._read_monitors()

    def results(self, final_states: torch.Tensor) -> list[SampledToken]:
        decoder = self._forward.decoder
        logits = decoder.sampling_logits(final_states[upload(self._final_places, decoder.device)])
        steps = []
        for step_wanted, readings in zip(self._wanted, self._readings_by_step(), strict=True):
            assert isinstance(step_wanted.item.stream, SamplingStream)
            steps.append(
                DecodeStep(
                    step_wanted.item.stream.sampler,
                    step_wanted.item.tokens,
                    readings,
                    self._edits_that_acted(step_wanted),
                )
            )
        # A head may be padded beyond the vocabulary.
        return sample_tokens(logits[:, : self._forward.model.vocabulary], steps, decoder.softmax)

    def _read_monitors(self) -> None:
        """Arranges one read at each monitored site, for all of the generations."""
        at_site: dict[Site, list[_Reading]] = defaultdict(list)
        for step, step_wanted in enumerate(self._wanted):
            for number, monitor in enumerate(step_wanted.readout.generation.sample.monitors):
                at_site[monitor.site].append(_Reading(step, number))
        for site, readings in at_site.items():
            rows = []
            directions = []
            for reading in readings:
                step_wanted = self._wanted[reading.step]
                rows.append(_watched_row(step_wanted, site))
                directions.append(step_wanted.readout.generation.sample.monitors[reading.monitor].direction)
            on_device = upload(np.array(directions), self._forward.decoder.device)
            self._forward.read(site, np.array(rows), partial(self._readings.take, readings, on_device))

    def _readings_by_step(self) -> list[list[float]]:
        by_step = [[0.0] * len(step_wanted.readout.generation.sample.monitors) for step_wanted in self._wanted]
        for reading, value in self._readings.by_name().items():
            by_step[reading.step][reading.monitor] = value
        return by_step

    def _edits_that_acted(self, wanted: Wanted[NextToken]) -> list[bool]:
        """Says of each edit of the generation's case whether it acted on the step's token."""
        generation = wanted.readout.generation
        acted = [False] * len(generation.case)
        edits_so_far = Counter[Site]()  # that cover the token at each site, gated or not
        for number in generation.coverage.at(wanted.readout.position):
            edit = generation.case[number]
            site = edit.site.whole  # the edits of all of a site's heads are in one hook
            if edit.gate is None:
                acted[number] = True
            else:
                row = _watched_row(wanted, site)
                acted[number] = self._forward.gate_was_open(site, row, edits_before=edits_so_far[site])
            edits_so_far[site] += 1
        return acted


def _watched_row(wanted: Wanted[NextToken], site: Site) -> int:
    """Returns the row that holds the step's token at the whole site of a monitor or a gate."""
    site_number = 1 + wanted.readout.generation.watched_sites.index(site)  # they come after the head's site
    return int(wanted.rows[0, site_number, 0])
