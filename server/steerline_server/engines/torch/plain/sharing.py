"""The trial at the start that finds what a model's cache allows the plain path to share.

Each kind of sharing is compared, block by block, with one pass that has no cache and no padding. Every block is handed
that pass's states, so rounding does not build up. In half precision a block's rounding can still hide a recurrent state
that was dropped or that took in some padding, so the trial also looks at those states themselves.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from steerline_server.engines.tokens import Ids
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.architectures import decoder_blocks
from steerline_server.engines.torch.models.own_pass import FAILURES, stream_of, trial_tokens
from steerline_server.engines.torch.plain.cached_model import CachedModel
from steerline_server.engines.torch.plain.caches import (
    STATE_KINDS,
    CachedRows,
    CachedTexts,
    copy_rows,
    copying_by_layer,
)
from steerline_server.engines.torch.plain.skipping import BlockOutput, only_stream, returning

_TEXTS = 3
_PREFIX = 7  # tokens of each text
_UNEQUAL_PREFIXES = (_PREFIX, 1, 2)  # so short that padding would be most of what a recurrent state has seen
_PADDED_PREFIX = 5  # tokens of a text that is padded to a whole one's length
_REST = 4  # tokens after a prefix
_COPIED_ROWS = (1, 0, 2, 1)
# How far a block's output may be off, as a share of what the block adds; and a cached state, as a share of its norm.
_FLOAT32_BLOCK_TOLERANCE = 3e-4
_COARSE_BLOCK_TOLERANCE = 0.02
_STREAM_ROUNDINGS = 4  # that are allowed besides, in the stream's own dtype
# Of a cached state, so that even a faint trace of it shows in its block's output. Float16 may overflow at the first.
_MAGNIFICATIONS = (2.0**14, 2.0**7, 2.0**2)


class Sharing(NamedTuple):
    """What gives the numbers of the unshared pass on a model. The others need `copies`."""

    copies: bool = False  # cached texts of one length can be copied into a batch, and go on a token at a time
    several_tokens: bool = False  # they can go on by several tokens in one pass
    padded_width: int = 0  # up to which texts of different lengths can be in one cache
    late_start: bool = False  # a pass can leave the lower blocks out, if it is given their output
    state_bytes: int = 0  # that one text takes in a cache, besides its keys and values

    def limits(self) -> str:
        """Says what the model does without, or gives ''."""
        if not self.copies:
            return "its cache cannot be copied, so cases share no work and generations take turns"
        lacks = []
        if not self.several_tokens:
            lacks.append("its cache takes one token at a time, so only steers of the last token share their prompt")
        if not self.padded_width:
            lacks.append("its cache cannot be padded, so only generations of one length advance together")
        if not self.late_start:
            lacks.append("its blocks cannot be left out, so every pass starts at the first")
        return "; ".join(lacks)


@torch.inference_mode()
def find_sharing(model: CachedModel, forms: Mapping[torch.nn.Module, BlockOutput], rounds_coarsely: bool) -> Sharing:
    """`forms` has some output of each block."""
    trial = _Trial(model, rounds_coarsely)
    if not _passes(trial.copies):
        return Sharing()
    several_tokens = _passes(trial.several_tokens)
    ignores_padding = _passes(trial.no_block_asks_for_length)
    padded_width = sys.maxsize if ignores_padding else _positions_taken_alike(model.model.config)
    if padded_width < _PREFIX + _REST or not _passes(partial(trial.padding, several_tokens)):
        padded_width = 0
    late_start = _passes(partial(trial.late_start, forms))
    return Sharing(True, several_tokens, padded_width, late_start, trial.state_bytes())


def _positions_taken_alike(config: PreTrainedConfig) -> int:
    """For a model whose blocks take their position from the cache: how many positions they are known to treat alike."""
    text_config = config.get_text_config()
    if text_config.model_type == "llama4_text":  # its attention's temperature rises in steps
        return int(text_config.floor_scale) - 1
    return 0


def _passes(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except (AssertionError, KeyError, *FAILURES) as error:
        if is_out_of_memory(error):
            raise
        return False


class _Piece(NamedTuple):
    """The tokens of one of the trial's texts that one row of a pass is fed."""

    text: int
    positions: range


class _Trial:
    """A block's outputs are [layers, texts, tokens, hidden] here."""

    def __init__(self, model: CachedModel, rounds_coarsely: bool) -> None:
        self._model = model
        self._blocks = decoder_blocks(model.model)
        self._rounds_coarsely = rounds_coarsely
        self._tolerance = _COARSE_BLOCK_TOLERANCE if rounds_coarsely else _FLOAT32_BLOCK_TOLERANCE
        self._tokens = trial_tokens(model.model, _TEXTS * (_PREFIX + _REST)).view(_TEXTS, -1)

    def copies(self) -> bool:
        if not self._prefixes.can_be_copied:
            return False
        self._model.predict([self._ids(_Piece(0, range(_PREFIX, _PREFIX + _REST)))])  # as another call would
        return (
            self._rest_agrees(self._prefixes, _COPIED_ROWS, count=1)
            and self._steps_agree(self._copies(), _COPIED_ROWS)
            and self._states_are_used(count=1)
        )

    def several_tokens(self) -> bool:
        return self._rest_agrees(self._prefixes, _COPIED_ROWS, count=_REST) and self._states_are_used(count=_REST)

    def padding(self, several_tokens: bool) -> bool:
        """Tries prefixes that were padded for their pass, and ones that ran alone and were joined afterwards."""
        if not self._padded_pass_agrees():
            return False
        pieces = [_Piece(text, range(length)) for text, length in enumerate(_UNEQUAL_PREFIXES)]
        texts = range(_TEXTS)
        padded = self._prefill(pieces)
        joined = copy_rows([CachedRows(self._prefill([piece]), [0]) for piece in pieces])
        if not self._states_agree(padded, joined):
            return False
        if not self._rest_agrees(padded, _COPIED_ROWS, count=_REST if several_tokens else 1):
            return False
        # As when the longest generation has left, and others have come.
        regrouped = copy_rows([CachedRows(padded, [1, 2]), CachedRows(joined, [1])])
        return self._steps_agree(regrouped, [1, 2, 1]) and self._steps_agree(joined, texts)

    def no_block_asks_for_length(self) -> bool:
        """A block that takes its position from the cache would count the padding.

        No short text need show that: Llama 4 scales its queries so, but only from position 8,191 on.
        """
        cached = self._copies()
        get_seq_length = cached.cache.get_seq_length
        was_asked = False

        def noting(*args: object, **named: object) -> object:
            nonlocal was_asked
            was_asked = True
            return get_seq_length(*args, **named)

        def start_noting(block: object, args: object) -> None:
            cached.cache.get_seq_length = noting

        with self._blocks[0].register_forward_pre_hook(start_noting):
            self._feed(_next_pieces(cached, _COPIED_ROWS, 1), cached)
        return not was_asked

    def late_start(self, forms: Mapping[torch.nn.Module, BlockOutput]) -> bool:
        """Says whether no block takes anything but the stream from a lower one, as Gemma 4's take keys and values.

        For any two blocks, some pass must run the higher without the lower, and give exactly the usual outputs. In
        binary, the higher's number has a 1 in some place where the lower's has a 0. So one pass for each place will do,
        which runs the blocks that have a 1 there. Of eight blocks, those are 1 3 5 7, then 2 3 6 7, then 4 5 6 7.
        """
        pieces = _next_pieces(self._copies(), _COPIED_ROWS, 1)
        _, usual = self._feed(pieces, self._copies())
        for bit in range((len(self._blocks) - 1).bit_length()):
            skipped = {}
            for layer, block in enumerate(self._blocks):
                is_run = (layer >> bit) % 2 == 1
                if not is_run:
                    skipped[block] = only_stream(forms[block], usual[layer].clone())
            with returning(skipped):
                _, outputs = self._feed(pieces, self._copies())
            if not torch.equal(outputs, usual):
                return False
        return True

    def state_bytes(self) -> int:
        return sum(state.nbytes for kind in STATE_KINDS for _, state in self._prefixes.states(kind)) // _TEXTS

    @cached_property
    def _expected(self) -> torch.Tensor:
        """The blocks' outputs for the whole texts, with no cache."""
        outputs = []
        with self._after_each_block(lambda layer, states: outputs.append(states.clone())):
            self._model.model(input_ids=self._tokens, use_cache=False)
        return torch.stack(outputs)

    @cached_property
    def _prefixes(self) -> CachedTexts:
        return self._prefill([_Piece(text, range(_PREFIX)) for text in range(_TEXTS)])

    def _copies(self) -> CachedTexts:
        return copy_rows([CachedRows(self._prefixes, _COPIED_ROWS)])

    def _padded_pass_agrees(self) -> bool:
        """Compares only the texts that have padding, or in half precision the other's tokens would outvote theirs."""
        whole = _Piece(0, range(_PREFIX + _REST))
        short = [_Piece(text, range(_PADDED_PREFIX)) for text in range(1, _TEXTS)]
        _, outputs = self._feed([whole, *short], before=None)
        return self._agrees(outputs[:, 1:, -_PADDED_PREFIX:], short)

    def _steps_agree(self, cached: CachedTexts, texts: Sequence[int]) -> bool:
        """Feeds the rests a token at a time. `texts` says which text each row of the cache has."""
        rests = _next_pieces(cached, texts, _REST)
        outputs = []
        for _ in range(_REST):
            cached, step_outputs = self._feed(_next_pieces(cached, texts, 1), cached)
            outputs.append(step_outputs)
        return self._agrees(torch.cat(outputs, 2), rests)

    def _rest_agrees(self, prefixes: CachedTexts, texts: Sequence[int], count: int) -> bool:
        """Feeds copies of these texts' prefixes so many tokens at once, as a score does."""
        with copying_by_layer(CachedRows(prefixes, texts), self._blocks, range(len(self._blocks))) as cached:
            rests = _next_pieces(cached, texts, count)
            _, outputs = self._feed(rests, cached)
        return self._agrees(outputs, rests)

    def _agrees(self, outputs: torch.Tensor, pieces: Sequence[_Piece]) -> bool:
        expected = torch.stack([self._expected[:, piece.text, piece.positions] for piece in pieces], 1).float()
        added = expected.diff(dim=0, prepend=torch.zeros_like(expected[:1]))
        rounding = _STREAM_ROUNDINGS * torch.finfo(outputs.dtype).eps * expected.norm(dim=-1)
        allowed = self._tolerance * added.norm(dim=-1) + rounding  # [layers, texts, tokens]
        is_close = (outputs.float() - expected).norm(dim=-1) <= allowed
        if not self._rounds_coarsely:
            return bool(is_close.all())
        # Rounding sends a token to another expert now and then. So in each block, most tokens must be close.
        return bool(outputs.isfinite().all() and (is_close.flatten(1).float().mean(1) > 0.5).all())

    def _states_are_used(self, count: int) -> bool:
        """Says whether each recurrent and convolution state was written, and is read by a pass of so many tokens."""
        return all(self._are_used(kind, count) for kind in STATE_KINDS if any(self._prefixes.states(kind)))

    def _are_used(self, kind: str, count: int) -> bool:
        """Says whether magnifying the states of this kind changes the output of every block that has one.

        An output that is not finite shows nothing: a state that has overflowed gives NaN even if it is multiplied by 0.
        """
        pieces = _next_pieces(self._copies(), _COPIED_ROWS, count)
        _, usual = self._feed(pieces, self._copies())
        unproven = {layer for layer, _ in self._prefixes.states(kind)}
        for factor in _MAGNIFICATIONS:
            magnified = self._copies()
            for _, state in magnified.states(kind):
                state.mul_(factor)
            _, outputs = self._feed(pieces, magnified)
            for layer, output in enumerate(outputs):
                if output.isfinite().all() and not torch.equal(output, usual[layer]):
                    unproven.discard(layer)
            if not unproven:
                return True
        return False

    def _states_agree(self, cached: CachedTexts, expected: CachedTexts) -> bool:
        for kind in STATE_KINDS:
            for (_, state), (_, wanted) in zip(cached.states(kind), expected.states(kind), strict=True):
                error = (state.float() - wanted.float()).flatten(1).norm(dim=1)  # [texts]
                if not (error <= self._tolerance * wanted.float().flatten(1).norm(dim=1)).all():
                    return False
        return True

    def _prefill(self, pieces: Sequence[_Piece]) -> CachedTexts:
        cached, _ = self._feed(pieces, before=None)
        return cached

    def _feed(self, pieces: Sequence[_Piece], before: CachedTexts | None) -> tuple[CachedTexts, torch.Tensor]:
        """Returns the cache and the blocks' outputs. The pass itself goes on from the expected ones."""
        expected = self._expected
        outputs = []

        def exchange(layer: int, states: torch.Tensor) -> None:
            outputs.append(states.clone())
            for row, piece in enumerate(pieces):
                states[row, -len(piece.positions) :] = expected[layer, piece.text, piece.positions]

        with self._after_each_block(exchange):
            cached = self._model.predict([self._ids(piece) for piece in pieces], before).cached
        if cached is None:
            raise TypeError("it has no cache")
        return cached, torch.stack(outputs)

    def _ids(self, piece: _Piece) -> Ids:
        return tuple(self._tokens[piece.text, piece.positions].tolist())

    @contextmanager
    def _after_each_block(self, callback: Callable[[int, torch.Tensor], None]) -> Iterator[None]:
        def hook(layer: int, block: object, args: object, output: BlockOutput) -> None:
            callback(layer, stream_of(output))

        with ExitStack() as hooks:
            for layer, block in enumerate(self._blocks):
                hooks.enter_context(block.register_forward_hook(partial(hook, layer)))
            yield


def _next_pieces(cached: CachedTexts, texts: Sequence[int], count: int) -> list[_Piece]:
    return [_Piece(text, range(length, length + count)) for text, length in zip(texts, cached.lengths, strict=True)]
