"""On the plain path, choices that start alike share a sequence, or at least the states of their common start."""

from types import SimpleNamespace

from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.torch.plain.sequences import Sequences


def test_the_common_start_of_choices_is_read_from_one_sequence():
    sequences = Sequences(SimpleNamespace(layers=2, is_past_rope_switch=lambda length: False))
    choices = Choices(((5, 6, 9), (5, 7, 9), (5, 8)))
    [rows] = sequences.add(Item((1, 2), CaseList([()]), (choices,)))
    assert [sequence.tokens for sequence in sequences.all] == [(1, 2, 5, 6), (1, 2, 5, 7)]
    # The sequences have rows 0-3 and 4-7. A choice reads the row before each of its tokens: 1 2 3, 1 2 7, and 1 2.
    assert rows.tolist() == [[[1, 2, 3, 1, 2, 7, 1, 2]]]
