"""A batch's tensors go when it ends. In a cycle they would wait for the collector, which a server seldom runs."""

import gc

import numpy as np
import pytest

import steerline as sl
from steerline_data.sites import Site
from steerline_server.engines.generation import MonitorDirection
from steerline_server.engines.items import Item
from support.in_process import InProcess


@pytest.fixture
def our_garbage():
    """Stops the collector, and gives a function that names the classes of ours that only the collector could free."""

    def find():
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        gc.set_debug(0)
        kinds = {type(held) for held in gc.garbage}
        gc.garbage.clear()
        return {kind.__name__ for kind in kinds if kind.__module__.startswith("steerline_server.engines.torch")}

    gc.disable()
    yield find
    gc.enable()


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_a_batch_leaves_no_cycle_behind(architecture, tiny_model, vectors, our_garbage):
    served = InProcess(tiny_model(architecture), vectors)
    steers = [sl.Steer("a", [1], when={"vector": "b", "above": 0})]
    monitors = [MonitorDirection(Site(2), np.full(64, 1 / 8, np.float32))]
    gc.collect()

    served.run([served.item(range(2, 12), [steers], choices=[[9], [10, 11]], layers=[1, 2])])
    stream = served.engine.stream(served.generation([7], steers, monitors=monitors))
    assert stream.admit((7,))
    served.run([Item.decode_step(stream, (7,))])
    assert our_garbage() == set()
