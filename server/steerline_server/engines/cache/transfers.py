"""What a batch moves between its rows and the KV pool. The cache decides it, and the shared path carries it out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass
class KVWrites:
    """Row `rows[i]` writes its keys and values to `slots[i]`, at the layers from the first to the last, inclusive."""

    rows: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    first_layers: list[int] = field(default_factory=list)
    last_layers: list[int] = field(default_factory=list)

    def add(self, row: int, slot: int, first_layer: int, last_layer: int) -> None:
        self.rows.append(row)
        self.slots.append(slot)
        self.first_layers.append(first_layer)
        self.last_layers.append(last_layer)


@dataclass
class StateWrites:
    """Row `rows[i]` writes its hidden state after each layer from 0 to `last_layers[i]`, to that layer of `slots[i]`.

    A state is wider than one layer of a slot, and so takes several.
    """

    rows: list[int] = field(default_factory=list)
    slots: list[Sequence[int]] = field(default_factory=list)  # each has the same length
    last_layers: list[int] = field(default_factory=list)

    def add(self, row: int, slots: Sequence[int], last_layer: int) -> None:
        self.rows.append(row)
        self.slots.append(slots)
        self.last_layers.append(last_layer)


class SlotCopy(NamedTuple):
    """Copies the layers from 0 to `last_layer`. Up to its fork, a steered token equals its cached, unsteered twin."""

    from_slot: int
    to_slot: int
    last_layer: int


class Packing(NamedTuple):
    """Moves a token that a sliding window has passed, and of which only the layers of full attention are still needed.

    Several such tokens share one slot. An address names a slot and one part of it.
    """

    slot: int
    address: int


@dataclass
class Transfers:
    kv_writes: KVWrites = field(default_factory=KVWrites)
    state_writes: StateWrites = field(default_factory=StateWrites)
    copies: list[SlotCopy] = field(default_factory=list)
    packings: list[Packing] = field(default_factory=list)
    # For each cached token whose hidden state the batch may load: by the token's own slot, the slots of its states.
    slots_to_load: dict[int, Sequence[int]] = field(default_factory=dict)
