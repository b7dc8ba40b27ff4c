"""The vLLM engine against the reference, through a real server."""

import asyncio

import pytest
from running import service
from suite import Suite

import steerline as sl
from conformance.scores import Served
from steerline_play.work.grid_maps import point_at
from support import actor
from support.playing import find_from_lists, finished, open_tab
from support.reference import Reference


class TestEager(Suite):
    @pytest.fixture(scope="class")
    @staticmethod
    def served(tiny_model, vectors):
        with service(tiny_model(), "--enforce-eager") as client:
            assert (client.info().engine, client.info().dtype) == ("vllm", "float32")
            yield Served(client, Reference(tiny_model()), vectors, examples=10)


def test_tune_works_with_means_alone():
    trait = sl.Trait(actor.PIRATE, questions=actor.QUESTIONS)
    options = {"judge": actor.pirate_share, "max_tokens": 12}
    with service(actor.FOLDER, "--enforce-eager") as client:
        with pytest.raises(sl.SteerlineError, match="the vllm engine does not support 'gradients'"):
            client.tune(trait, methods=["train"], **options)
        tuned = client.tune(trait, **options)
    assert tuned.works, tuned.reason
    assert set(tuned.trials["method"]) == {"means"}
    assert tuned.held_out.filter(case="steered")["kl"].item() > 0


def test_the_page_has_a_chat_and_effects_and_says_what_it_lacks(tiny_model, tmp_path):
    async def use(address):
        async with open_tab(address, tmp_path) as tab:
            grid = await find_from_lists(tab)
            tab.take_to_chat([grid.steer(point_at(grid, 0, 1))], grid.vectors)
            await finished(tab.chat.plain.job, tab.chat.steered.job)
            tab.show("inspect")
            await finished(tab.inspection.job)
            return tab, grid

    with service(tiny_model(), "--enforce-eager") as client:
        tab, grid = asyncio.run(use(client.address))
    assert len(grid.points) == 24
    assert all(measured.cost > 0 for measured in grid.points.values())
    assert tab.chat.plain.replies[0].text != tab.chat.steered.replies[0].text
    lacks = tab.model.lacks
    assert (lacks.cost, lacks.lens, lacks.patching) == ("", "", "")
    assert "the vllm engine" in lacks.attention
    assert tab.inspection.job.status.state == "done"
