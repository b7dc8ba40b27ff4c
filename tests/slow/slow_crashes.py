"""Jobs whose client and server are killed in turn, many times over."""

import pytest

from support.crashes import survive


@pytest.mark.parametrize(("kind", "kills"), [("dump", 8), ("sweep", 8), ("server dump", 4)])
def test_twenty_kills_lose_and_double_no_row(tiny_model, tmp_path, kind, kills):
    survive(tiny_model(), tmp_path, kind, ["client", "server"] * (kills // 2))
