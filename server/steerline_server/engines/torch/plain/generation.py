"""Generation on the plain path: the steps of a batch go through the model together, as far as its cache allows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from steerline_server.engines.base import ModelInfo, Pause
from steerline_server.engines.generation import SampledToken
from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.kernels.softmax import Softmax
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.sites import ModelSites
from steerline_server.engines.torch.plain.batching import Batching, Split
from steerline_server.engines.torch.plain.cached_model import CachedModel
from steerline_server.engines.torch.plain.caches import CachedTexts
from steerline_server.engines.torch.plain.hooks import FedSequence, PlainHooks
from steerline_server.engines.torch.plain.prefix_pass import run_prefixes
from steerline_server.engines.torch.plain.prefixes import Candidate, find_prefixes
from steerline_server.engines.torch.plain.streams import Cohorts, PlainStream
from steerline_server.engines.torch.readouts.monitors import MonitorReadings
from steerline_server.engines.torch.readouts.sampling import DecodeStep, sample_tokens

Texts = Mapping[PlainStream, Ids]  # all of each generation's tokens so far


class PlainSteps(NamedTuple):
    tokens: dict[PlainStream, SampledToken]
    computed_tokens: int  # without any padding


class PlainGenerator:
    def __init__(
        self, model: CachedModel, info: ModelInfo, sites: ModelSites, batching: Batching, cohorts: Cohorts
    ) -> None:
        self._model = model
        self._info = info
        self._sites = sites
        self._batching = batching
        self._cohorts = cohorts

    def step(self, texts: Texts, pause: Pause) -> PlainSteps:
        """Samples the token after each text."""
        for stream, tokens in texts.items():
            last = len(tokens) - 1
            # LongRoPE's keys all change when a sequence outgrows the switch.
            if stream.cached_tokens != last or last == self._info.rope_switch:
                self._cohorts.drop(stream)
        self._cohorts.make_room(0)  # a dropped row and its replacement may not both fit
        computed_tokens = self._prefill_common_prompts(texts, pause)
        whole = {stream: Split(len(tokens), rest=0) for stream, tokens in texts.items() if not stream.cached_tokens}
        going_on = {stream: stream.decoding() for stream in texts if stream.cached_tokens}

        sampled: dict[PlainStream, SampledToken] = {}
        for streams in self._batching.decode_steps(going_on):
            pause()
            sampled |= self._decode(streams, texts)
        for streams in self._batching.prefills(whole):
            pause()
            sampled |= self._run(streams, texts, before=None)
        computed_tokens += len(going_on) + sum(split.prefix for split in whole.values())
        return PlainSteps(sampled, computed_tokens)

    def _prefill_common_prompts(self, texts: Texts, pause: Pause) -> int:
        """Caches, once, the texts that new streams have alike but for the last token. Returns the tokens computed."""
        streams = [stream for stream in texts if not stream.cached_tokens]
        candidates = []
        for stream in streams:
            tokens = texts[stream]
            candidates.append(Candidate(tokens, len(tokens) - 1, stream.generation.case, len(stream.generation.prompt)))

        def may_start_at(place: int, length: int) -> bool:
            return length == candidates[place].unread and self._batching.may_split(Split(length, rest=1))

        prefixes = find_prefixes(candidates, may_start_at)
        for prefix in prefixes:
            pause()
            cached = run_prefixes(self._model, self._sites, [prefix], candidates)
            self._cohorts.keep(cached, {streams[place]: 0 for place in prefix.members})
        return sum(prefix.length for prefix in prefixes)

    def _decode(self, streams: Sequence[PlainStream], texts: Texts) -> dict[PlainStream, SampledToken]:
        """Joins the streams' caches, and feeds each its last token."""
        try:
            taken = self._cohorts.take(streams)
            return self._run(taken.streams, texts, taken.cached)
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                # Their caches are lost. If as many met again, they would lose them at every step.
                for stream in streams:
                    stream.most_together = max(len(streams) // 2, 1)
            raise

    def _run(
        self, streams: Sequence[PlainStream], texts: Texts, before: CachedTexts | None
    ) -> dict[PlainStream, SampledToken]:
        """Feeds one pass what the cache lacks of each text. The streams get their cache only if it succeeds."""
        fed = []
        for row, stream in enumerate(streams):
            first = 0 if before is None else before.lengths[row]
            generation = stream.generation
            fed.append(FedSequence(generation.case, len(generation.prompt), range(first, len(texts[stream]))))
        hooks = PlainHooks(self._model.model, self._sites, fed, padded_on_left=True)
        monitor_readings = MonitorReadings([stream.generation.sample.monitors for stream in streams])
        for read in monitor_readings.reads(self._model.model.device):
            hooks.read_last(read.site, read.steps, read.take)
        new_tokens = [texts[stream][sequence.positions.start :] for stream, sequence in zip(streams, fed, strict=True)]
        with hooks.attached():
            prediction = self._model.predict(new_tokens, before)
        if prediction.cached is not None:
            self._cohorts.keep(prediction.cached, {stream: row for row, stream in enumerate(streams)})

        steps = []
        for row, (stream, readings) in enumerate(zip(streams, monitor_readings.by_step(), strict=True)):
            acted = [hooks.acted(row, edit) for edit in range(len(stream.generation.case))]
            steps.append(DecodeStep(stream.sampler, texts[stream], readings, acted))
        return dict(zip(streams, sample_tokens(prediction.logits, steps, Softmax()), strict=True))
