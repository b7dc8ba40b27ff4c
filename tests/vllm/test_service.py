"""The vLLM engine against the reference, through a real server."""

import pytest
from running import service
from suite import Suite

import steerline as sl
from conformance.scores import Served
from support import actor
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
    assert tuned.held_out.filter(case="steered")["kl"].item() is None  # which this engine does not give
