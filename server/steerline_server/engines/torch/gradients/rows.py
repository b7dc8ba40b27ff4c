"""Where the tokens of some texts lie among a pass's rows."""

from collections.abc import Sequence
from itertools import accumulate

import torch


class TextRows:
    """A run of positions from each text, laid end to end. If `padded`, each takes as many rows as the longest."""

    def __init__(self, runs: Sequence[range], device: torch.device, padded: bool = False) -> None:
        self.runs = runs
        self.device = device
        self.lengths = [len(run) for run in runs]
        taken = [max(self.lengths)] * len(runs) if padded else self.lengths
        *self._first_rows, self.count = accumulate(taken, initial=0)

    def row(self, text: int, position: int) -> int:
        return self._first_rows[text] + position - self.runs[text].start

    def at(self, positions_by_text: Sequence[Sequence[int]]) -> torch.Tensor:
        """Returns the rows that hold these positions of each text, in turn."""
        rows = []
        for text, positions in enumerate(positions_by_text):
            rows += [self.row(text, position) for position in positions]
        return torch.tensor(rows, dtype=torch.long, device=self.device)
