"""Calls that are under way together make their cases once, if those are the same in every way."""

import asyncio
import threading
import weakref

import numpy as np
import pytest

import steerline as sl
from steerline_data.cases import Cases
from steerline_server.calls.common import Backend, Request
from steerline_server.calls.experiment import Experiment
from steerline_server.calls.vector_sets import VectorSets
from steerline_server.engines.base import ModelInfo
from steerline_server.limits import Limits

MODEL = ModelInfo("tiny", "", "llama", 4, 8, 99, 99, "float32", "torch", "shared", "cpu", {"resid_post": 8})
UP = [sl.Steer("v", [1])]
DOWN = [sl.Steer("v", [1], alpha=-1)]


@pytest.fixture
def backend():
    sets = VectorSets(MODEL, [], capacity=1 << 20, fit_sae=None)
    return Backend(MODEL, None, None, sets, Limits(), data_dir=None, generation_config={})


def upload(backend, value):
    async def chunks():
        yield sl.Vectors({"v": np.full((4, 8), value)})._to_bytes()

    return asyncio.run(backend.vector_sets.upload(chunks()))


def experiment(backend, cases, vector_set):
    return Experiment(backend, cases, Request([], [], backend.vector_sets.resolver([vector_set]), threading.Event()))


def test_the_same_cases_are_made_once_and_are_gone_with_their_last_call(backend):
    ones = upload(backend, 1.0)
    first = experiment(backend, Cases(["v"], [1, 2]), ones)
    assert experiment(backend, Cases(["v"], [1, 2]), ones).labels is first.labels
    labels = weakref.ref(first.labels)
    del first
    assert labels() is None


def test_another_set_with_the_same_names_has_cases_of_its_own(backend):
    ones = upload(backend, 1.0)
    twos = upload(backend, 2.0)
    first = experiment(backend, Cases(["v"], [1]), ones)
    assert experiment(backend, Cases(["v"], [1]), twos).labels is not first.labels


@pytest.mark.parametrize(
    ("cases", "others"),
    [
        (Cases(["v"], [0.0]), Cases(["v"], [-0.0])),
        (Cases(named={"up": UP, "down": DOWN}), Cases(named={"down": DOWN, "up": UP})),
        (Cases(named={"up": UP}), Cases(named={"up": DOWN})),
        (Cases(named={"up": UP}), Cases(named={"up": UP}, background=DOWN)),
    ],
)
def test_cases_that_differ_in_any_way_are_not_shared(backend, cases, others):
    ones = upload(backend, 1.0)
    first = experiment(backend, cases, ones)
    assert experiment(backend, others, ones).labels is not first.labels
