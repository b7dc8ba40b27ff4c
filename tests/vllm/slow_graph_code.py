"""The compiled code that a CUDA graph would record for a hook."""

import psutil
import pytest
import torch

from steerline_data.sites import Site
from steerline_server.engines.vllm.plugin import hooks
from steerline_server.engines.vllm.plugin.effect_table import EffectTable
from steerline_server.engines.vllm.plugin.kept_states import KeptStates
from steerline_server.engines.vllm.plugin.step_table import StepTable

CPU = torch.device("cpu")
WIDTHS = {Site(0, "heads"): 128, Site(0): 64}
TOKENS = 6


@pytest.mark.parametrize("site", WIDTHS)
def test_it_touches_only_the_kept_states_of_its_own_tokens(site, monkeypatch):
    """The compiler can turn a write into some rows into a copy of them all. Memory that is untouched is not held."""
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "0")
    compiled = torch.compile(hooks.edit, dynamic=True, fullgraph=True)
    step = StepTable(list(WIDTHS), heads=4, max_steers=2, graph_tokens=TOKENS, device=CPU)
    effects = EffectTable(max_effects=9, width=128, device=CPU)

    def share_of_the_states_touched():
        kept = KeptStates(step.columns, places=1_000_000, width=128, dtype=torch.float32, device=CPU)
        before = psutil.Process().memory_info().rss
        compiled(torch.randn(TOKENS, WIDTHS[site]), None, step.of_all_rows(site, TOKENS), 1.0, effects, kept)
        return (psutil.Process().memory_info().rss - before) / kept.states.nbytes

    share_of_the_states_touched()  # which compiles it
    assert share_of_the_states_touched() < 0.1
