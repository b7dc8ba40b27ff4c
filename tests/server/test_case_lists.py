"""A list of cases shares its parts between items, and does not keep every part that it was ever cut into."""

import gc

from steerline_server.engines.edits.edit import CaseList
from support.edits import edit

CASES = 100


def live_cases():
    return sum(len(held) for held in gc.get_objects() if type(held) is CaseList)


def test_the_same_run_is_the_same_list_and_old_runs_are_forgotten():
    cases = CaseList((edit(0, "last", alpha),) for alpha in range(CASES))
    gc.collect()
    before = live_cases()
    for stop in range(1, CASES):
        part = cases.part(slice(0, stop), with_first=False)
        assert part == cases[:stop]
        assert cases.part(slice(0, stop), with_first=False) is part
    assert live_cases() - before <= 5 * CASES
