"""Computes `NextToken` on the shared path, for the decode steps of all generations in a batch at once."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from steerline_data.sites import Site
from steerline_server.engines.cache.pool_stream import PoolStream
from steerline_server.engines.generation import Generation, SampledToken
from steerline_server.engines.readouts.next_token import NextToken
from steerline_server.engines.torch.copies import upload
from steerline_server.engines.torch.readouts.monitors import MonitorReadings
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


class NextTokenReader(Reader[NextToken]):
    def __init__(self, wanted: Sequence[Wanted[NextToken]], forward: ForwardPass) -> None:
        assert isinstance(forward, SharedPass)
        self._wanted = wanted
        self._forward = forward
        # A step's rows are [cases, sites, tokens]. It has one case and one token, and site 0 is the head's.
        self._final_places = forward.keep_final(np.array([step_wanted.rows[0, 0, 0] for step_wanted in wanted]))
        self._readings = MonitorReadings([step_wanted.readout.generation.sample.monitors for step_wanted in wanted])
        for read in self._readings.reads(forward.decoder.device):
            rows = [_watched_row(wanted[step], read.site) for step in read.steps]
            forward.read(read.site, np.array(rows), read.take)

    def results(self, final_states: torch.Tensor) -> list[SampledToken]:
        decoder = self._forward.decoder
        logits = decoder.sampling_logits(final_states[upload(self._final_places, decoder.device)])
        steps = []
        for step_wanted, readings in zip(self._wanted, self._readings.by_step(), strict=True):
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
