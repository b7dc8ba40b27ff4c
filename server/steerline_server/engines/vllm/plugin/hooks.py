"""What happens to the states at one site: its edits in turn, then any patch, and then what is to be read is kept."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from vllm.distributed import get_tp_group

from steerline_data.sites import Site
from steerline_server.engines.edits.arithmetic import add, rounded, steer
from steerline_server.engines.vllm.plugin.attaching import Hook
from steerline_server.engines.vllm.plugin.effect_table import EffectTable
from steerline_server.engines.vllm.plugin.kept_states import KeptStates
from steerline_server.engines.vllm.plugin.step_table import BusyRows, SiteWork, StepTable

_ROWS_AT_ONCE = 512  # vLLM sizes its cache after a pass in which no hook has work, so ours must take little memory


@dataclass(frozen=True)
class Tables:
    """What all of a worker's hooks share."""

    step: StepTable
    effects: EffectTable
    kept: KeptStates | None  # only for our own server


class SiteHook(Hook):
    """A step that a CUDA graph may replay runs every turn on every token. Any other runs only what it needs."""

    def __init__(self, site: Site, width: int, in_halves: bool, multiplier: float, tables: Tables) -> None:
        super().__init__(width, in_halves)
        self._site = site
        self._multiplier = multiplier  # the site's states are so many times what its module returns
        self._tables = tables
        self._group = get_tp_group()
        self._is_dealt_out = site.component == "heads" and self._group.world_size > 1

    def is_idle(self) -> bool:
        step = self._tables.step
        return not step.graph_tokens and step.busy_rows(self._site) is None

    def run(self, states: torch.Tensor, residual: torch.Tensor | None) -> None:
        step = self._tables.step
        if len(states) <= step.graph_tokens:
            self._edit_with(_fused_edit(), states, residual, step.of_all_rows(self._site, len(states)))
        elif states.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"vLLM records a CUDA graph of {len(states)} tokens, which Steerline would not steer")
        elif busy := step.busy_rows(self._site):
            self._edit_busy_rows(states, residual, busy)

    def _edit_busy_rows(self, states: torch.Tensor, residual: torch.Tensor | None, busy: BusyRows) -> None:
        rows, work = busy
        if len(rows) <= _ROWS_AT_ONCE:
            self._edit_rows(states, residual, rows, work)
            return
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            run = slice(start, start + _ROWS_AT_ONCE)
            self._edit_rows(states, residual, rows[run], work.of_tokens(run))

    def _edit_rows(
        self, states: torch.Tensor, residual: torch.Tensor | None, rows: torch.Tensor, work: SiteWork
    ) -> None:
        if work.only_adds and work.kept_at is None and not work.heads and self._multiplier == 1:
            _add_to_rows(states, residual, rows, work, self._tables.effects)
            return
        busy_states = states.index_select(0, rows)
        busy_residual = None if residual is None else residual.index_select(0, rows)
        self._edit_with(edit, busy_states, busy_residual, work)
        states.index_copy_(0, rows, busy_states)
        if residual is not None and busy_residual is not None:
            residual.index_copy_(0, rows, busy_residual)

    def _edit_with(
        self, apply: Callable[..., None], states: torch.Tensor, residual: torch.Tensor | None, work: SiteWork
    ) -> None:
        effects = self._tables.effects
        if not self._is_dealt_out:
            apply(states, residual, work, self._multiplier, effects, self._tables.kept)
            return
        # A norm or a projection takes all the heads. So each worker edits them all, and keeps its own.
        all_heads = self._group.all_gather(states.contiguous(), dim=-1)
        apply(all_heads, None, work, self._multiplier, effects, self._tables.kept)
        first = self._group.rank_in_group * self.width
        states.copy_(all_heads[:, first : first + self.width])


def edit(
    states: torch.Tensor,
    residual: torch.Tensor | None,
    work: SiteWork,
    multiplier: float,
    table: EffectTable,
    kept: KeptStates | None,
) -> None:
    """Changes the states [tokens, width] in place. It never branches on what a tensor holds."""
    stream = states if residual is None else states + residual
    edited = stream.float()
    if multiplier != 1:
        edited = edited * multiplier

    tokens, turns, _ = work.effects.shape
    changed = torch.zeros(tokens, 1, dtype=torch.bool, device=states.device)
    acted_by_turn = []
    for turn in range(turns):
        edited, acted = _take_turn(edited, work.effects[:, turn], table)
        changed = changed | acted.any(dim=1, keepdim=True)
        acted_by_turn.append(acted)

    if kept is not None and work.kept_at is not None:
        edited, is_patched = _patched(edited, work, kept)
        changed = changed | is_patched
        _put_rows(kept.states, work.kept_at, rounded(edited, kept.states.dtype))
        if turns:
            _put_rows(kept.acted, work.kept_at, torch.cat(acted_by_turn, dim=1))

    if multiplier != 1:
        edited = edited / multiplier
    # Other rows keep both halves, and so the very rounding that they have without us.
    states.copy_(torch.where(changed, rounded(edited, states.dtype), states))
    if residual is not None:
        residual.masked_fill_(changed, 0)


def _add_to_rows(
    states: torch.Tensor, residual: torch.Tensor | None, rows: torch.Tensor, work: SiteWork, table: EffectTable
) -> None:
    """Does the commonest work, with the very result of `edit`, in a third of the operations."""
    stream = states.index_select(0, rows)
    if residual is not None:
        stream += residual.index_select(0, rows)
        residual.index_fill_(0, rows, 0)
    edited = stream.float()
    for turn in range(work.effects.shape[1]):
        effects = work.effects[:, turn, 0]
        directions = table.directions.index_select(0, effects).narrow(2, 0, edited.shape[1])
        edited = add(edited, directions, table.terms.index_select(0, effects))
    states.index_copy_(0, rows, rounded(edited, states.dtype))


@functools.cache
def _fused_edit() -> Callable[..., None]:
    """Returns `edit` as a few kernels, in place of a hundred. They are compiled once, for all layers and lengths."""
    return torch.compile(edit, dynamic=True)


def _take_turn(states: torch.Tensor, effects: torch.Tensor, table: EffectTable) -> tuple[torch.Tensor, torch.Tensor]:
    """Applies one turn's effects [tokens, 1 + heads]. Returns the states, and whether each effect's gate was open."""
    tokens, width = states.shape
    states, whole_acted = _steered(states, effects[:, 0], table)
    heads = effects.shape[1] - 1
    if not heads:
        return states, whole_acted[:, None]
    by_head, heads_acted = _steered(states.reshape(tokens * heads, width // heads), effects[:, 1:].flatten(), table)
    acted = torch.cat([whole_acted[:, None], heads_acted.view(tokens, heads)], dim=1)
    return by_head.view(tokens, width), acted


def _steered(states: torch.Tensor, effects: torch.Tensor, table: EffectTable) -> tuple[torch.Tensor, torch.Tensor]:
    directions = table.directions[effects, :, : states.shape[1]]
    return steer(states, directions, table.terms.index_select(0, effects))


def _patched(states: torch.Tensor, work: SiteWork, kept: KeptStates) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the states with any patches in them, and whether each token has one [tokens, 1]."""
    tokens, width = states.shape
    parts = max(work.heads, 1)  # a site without heads is one part
    is_patched = kept.is_patched[work.kept_at, :parts]
    patches = kept.states[work.kept_at, :width].float()
    by_part = torch.where(is_patched[..., None], patches.view(tokens, parts, -1), states.reshape(tokens, parts, -1))
    return by_part.view(tokens, width), is_patched.any(dim=1, keepdim=True)


def _put_rows(table: torch.Tensor, places: torch.Tensor, rows: torch.Tensor) -> None:
    """Pads the rows with zeros to the table's width. Compiled, a write into a slice would copy the whole table."""
    padding = table.shape[1] - rows.shape[1]
    table.index_put_((places,), torch.nn.functional.pad(rows, (0, padding)))
