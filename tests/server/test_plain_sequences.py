"""How the plain path lays items out as sequences, and which prefixes those share."""

from types import SimpleNamespace

import pytest

from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.torch.plain.prefixes import Candidate, find_prefixes
from steerline_server.engines.torch.plain.sequences import Sequences


def test_the_common_start_of_choices_is_read_from_one_sequence():
    sequences = Sequences(SimpleNamespace(layers=2, is_past_rope_switch=lambda length: False))
    choices = Choices(((5, 6, 9), (5, 7, 9), (5, 8)))
    [rows] = sequences.add(Item((1, 2), CaseList([()]), (choices,)))
    assert [sequence.tokens for sequence in sequences.all] == [(1, 2, 5, 6), (1, 2, 5, 7)]
    # The sequences have rows 0-3 and 4-7. A choice reads the row before each of its tokens: 1 2 3, 1 2 7, and 1 2.
    assert rows.tolist() == [[[1, 2, 3, 1, 2, 7, 1, 2]]]


@pytest.mark.parametrize(("cases", "lengths"), [(20, [80] * 10), (2, [50])])
def test_prompts_take_their_instruction_as_prefix_unless_their_cases_share_more(cases, lengths):
    prompts = [(*range(50), *[100 + number] * 31) for number in range(10)]
    candidates = [Candidate(prompt, unread=80, case=(), prompt_length=81) for prompt in prompts for _ in range(cases)]
    prefixes = find_prefixes(candidates, may_start_at=lambda place, length: True)
    assert [prefix.length for prefix in prefixes] == lengths
    assert sorted(place for prefix in prefixes for place in prefix.members) == list(range(len(candidates)))
