"""A dump of features, read a row group at a time, so that the memory taken does not grow with the dump."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from steerline_data.store.results import Results

_COLUMNS = ["row", "id", "position", "token_id", "features", "activations"]
_TEXT_STRIDE = 1 << 32  # between the places of two texts' first tokens: far more than any text is long


@dataclass(frozen=True)
class Active:
    """An entry for each token and each feature that is active on it, in the order of the tokens."""

    tokens: NDArray[np.int64]  # [entries]: the token's index in its stretch
    features: NDArray[np.int32]  # [entries]
    activations: NDArray[np.float32]  # [entries]

    def take(self, chosen: NDArray[np.bool_]) -> "Active":
        return Active(self.tokens[chosen], self.features[chosen], self.activations[chosen])


@dataclass(frozen=True)
class Stretch:
    """Consecutive tokens of a dump. Those at its ends are in the neighbouring stretch too, but only one *owns* each.

    A token's *place* counts its row and its position in one ascending number. Two tokens are n apart in one text
    exactly if their places are n apart.
    """

    table: pa.Table  # a row for each token
    places: NDArray[np.int64]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    token_ids: NDArray[np.int32]  # [tokens]
    owned: NDArray[np.bool_]  # [tokens]

    def active(self) -> Active:
        """Leaves out position 0. That state is the attention sink, whose features would be the top ones of any text."""
        features = self.table["features"].combine_chunks()
        activations = self.table["activations"].combine_chunks()
        tokens = pc.list_parent_indices(features).to_numpy()
        everywhere = Active(tokens, features.flatten().to_numpy(), activations.flatten().to_numpy())
        return everywhere.take(self.positions[tokens] > 0)


def stretches(dump: Results, margin: int) -> Iterator[Stretch]:
    """Yields stretches that together own each token once, and hold its text for `margin` tokens on either side.

    With a margin of 2, a text whose tokens 0-5 and 6-9 are in two row groups gives a stretch that holds 0-5 and owns
    0-3, and one that holds 2-9 and owns 4-9.
    """
    groups = [group for group in dump.row_groups() if group.rows]
    carried: list[pa.Table] = []
    owned_so_far = -1  # the last place that an earlier stretch owns
    for group in groups:
        table = pa.concat_tables([*carried, group.read(_COLUMNS)])
        positions = table["position"].to_numpy()
        places = table["row"].to_numpy() * _TEXT_STRIDE + positions
        last_owned = places[-1] if group is groups[-1] else places[-1] - margin
        owned = (places > owned_so_far) & (places <= last_owned)
        yield Stretch(table, places, positions, table["token_id"].to_numpy(), owned)
        owned_so_far = last_owned
        carried = [table.filter(places > last_owned - margin)]
