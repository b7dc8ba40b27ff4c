"""Generation on transformers' own forward pass and KV cache, with requests joining and leaving between tokens.

A prompt is read alone, a chunk at a time. Its keys and values then join one left-padded batch, in which every sequence
ends at the same column, so that transformers' causal and sliding-window masks hold for all of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from steerline_data.errors import SteerlineError
from steerline_server.engines.base import Generation, Token
from steerline_server.engines.torch.anatomy import decoder_blocks, rope_switch
from steerline_server.engines.torch.sampling import draw
from steerline_server.engines.torch.watch import Watch

_PROMPT_TOKENS_PER_STEP = 256  # all that scoring and the running generations wait for


@dataclass(eq=False)
class _Stream:
    generation: Generation
    generator: torch.Generator
    cache: Any = field(default_factory=DynamicCache)  # its own, until it joins the batch
    seen: int = 0  # tokens in the cache
    latest: int | None = None  # the last token drawn


class TorchDecoder:
    def __init__(self, model: Any, vocabulary: int) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._blocks = decoder_blocks(model)
        self._config = model.config.get_text_config()
        self._members: list[_Stream] = []
        self._cache: Any = None
        self._watch: Watch | None = None

    def start(self, generation: Generation) -> _Stream:
        if self._model._is_stateful:
            raise SteerlineError(f"{type(self._model).__name__} has no plain KV cache; generate with --engine vllm")
        switch = rope_switch(self._config)
        if switch and len(generation.context) + generation.max_tokens > switch:
            raise SteerlineError(f"this model's rotary embedding changes past {switch} tokens; stay within that")
        generator = torch.Generator(self._model.device)
        generator.manual_seed(generator.seed() if generation.seed is None else generation.seed)
        return _Stream(generation, generator)

    @torch.inference_mode()
    def step(self, streams: Sequence[_Stream]) -> list[Token | Exception | None]:
        """Advances the streams, and forgets any that is not among them. None for one still reading its prompt."""
        running = [stream for stream in streams if stream.latest is not None]
        if running != self._members:
            self._regroup(running)
        tokens: dict[_Stream, Token | Exception | None] = {}
        tokens.update(zip(running, self._decode() if running else (), strict=True))
        room = _PROMPT_TOKENS_PER_STEP
        for stream in streams:
            if stream.latest is None and room > 0:
                span = range(len(stream.generation.context))[stream.seen : stream.seen + _PROMPT_TOKENS_PER_STEP]
                room -= len(span)
                try:
                    tokens[stream] = self._read_prompt(stream, span)
                except Exception as error:  # it has a cache of its own, so the others can go on
                    tokens[stream] = error
        return [tokens.get(stream) for stream in streams]

    def _read_prompt(self, stream: _Stream, span: range) -> Token | None:
        context = stream.generation.context
        watch = self._new_watch([stream], [span])
        logits = self._forward([context[span.start : span.stop]], [span], None, stream.cache, watch)
        stream.seen = span.stop
        return self._tokens([stream], logits, watch)[0] if span.stop == len(context) else None

    def _decode(self) -> list[Token]:
        members, device = self._members, self._model.device
        spans = [range(stream.seen, stream.seen + 1) for stream in members]
        self._watch = self._watch or self._new_watch(members, spans)
        seen = [stream.seen for stream in members]
        mask = torch.arange(max(seen), -1, -1, device=device) <= torch.tensor(seen, device=device)[:, None]
        logits = self._forward([[stream.latest] for stream in members], spans, mask.long(), self._cache, self._watch)
        for stream in members:
            stream.seen += 1
        return self._tokens(members, logits, self._watch)

    def _regroup(self, running: list[_Stream]) -> None:
        rows = {stream: row for row, stream in enumerate(self._members)}
        old, self._cache, self._members, self._watch = self._cache, DynamicCache(), running, None
        width = max((stream.seen for stream in running), default=0)

        def stacked(layer: int, part: str) -> torch.Tensor:
            held = (getattr((old if s in rows else s.cache).layers[layer], part)[rows.get(s, 0)] for s in running)
            own = (tensor[:, -stream.seen :] for tensor, stream in zip(held, running, strict=True))
            return torch.stack([torch.nn.functional.pad(t, (0, 0, width - t.shape[1], 0)) for t in own])

        for layer in range(len(self._blocks) if running else 0):
            self._cache.update(stacked(layer, "keys"), stacked(layer, "values"), layer)
        for stream in running:
            stream.cache = None

    def _new_watch(self, streams: list[_Stream], spans: list[range]) -> Watch:
        return Watch([stream.generation for stream in streams], spans, self._config.hidden_size, self._model.device)

    def _forward(
        self, ids: Any, spans: list[range], mask: torch.Tensor | None, cache: Any, watch: Watch
    ) -> torch.Tensor:
        """The last position's logits, [sequences, vocabulary]."""
        device, head = self._model.device, self._model.get_output_embeddings()
        with watch.on(self._blocks), head.register_forward_pre_hook(lambda _, args: args[0][:, -1:]):
            output = self._model(
                input_ids=torch.tensor(ids, device=device),
                position_ids=torch.tensor([list(span) for span in spans], device=device),
                attention_mask=mask,
                past_key_values=cache,
                use_cache=True,
            )
        logits: torch.Tensor = output.logits[:, -1, : self._vocabulary].float()
        return logits

    def _tokens(self, streams: list[_Stream], logits: torch.Tensor, watch: Watch) -> list[Token]:
        drawn = torch.stack([draw(row, s.generation, s.generator) for row, s in zip(logits, streams, strict=True)])
        tokens = []
        each = zip(streams, logits, drawn.tolist(), logits.amax(-1).tolist(), *watch.results(), strict=True)
        for stream, row, token, largest, readings, acted in each:
            stream.latest = token
            logprob, likeliest = None, []
            if stream.generation.logprobs is not None:
                logprobs = row.log_softmax(-1)
                top = logprobs.topk(stream.generation.logprobs)
                logprob = logprobs[token].item()
                likeliest = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
            finite = all(map(math.isfinite, (largest, *readings)))
            tokens.append(Token(token, readings, acted, logprob, likeliest, finite))
        return tokens
