"""Valid requests and vector files with random harm done to them get a result or an error of ours, and nothing else."""

import random
from contextlib import suppress

import grpc
import numpy as np
import pytest
import torch
from google.protobuf.message import DecodeError

import steerline as sl
from steerline import wire
from steerline.v1 import steerline_pb2 as pb
from steerline_data.labels import label_table
from steerline_data.readers.vectors.gguf_files import write_gguf
from support.reference import assert_scores_equal

CODES = grpc.StatusCode
REFUSALS = {CODES.INVALID_ARGUMENT, CODES.NOT_FOUND, CODES.OUT_OF_RANGE, CODES.RESOURCE_EXHAUSTED}
STEER = {"vector": "held", "layers": [1], "alpha": 0.5, "positions": "-1,0:2", "when": {"vector": "held", "above": 1}}
CHAT = {"messages": [{"role": "user", "content": "a"}], "prefill": "b"}
PROMPTS = [{"text": "the cat", "id": "x"}, {"token_ids": [3, 4, 5]}, CHAT]
SCORED = {"prompts": PROMPTS, "choices": [" 1", " 2"], "values": [1, 2], "first_row": 5}
SAMPLING = {"max_tokens": 3, "temperature": 0.5, "top_p": 0.5, "top_k": 3, "seed": 1, "stop": ["z"], "logprobs": 2}
REQUESTS = {
    "Tokenize": pb.TokenizeRequest(prompts=PROMPTS, window=4, pieces=True),
    "Score": pb.ScoreRequest(**SCORED, steers=[STEER]),
    "Sweep": pb.SweepRequest(**SCORED, vectors=["held"], layers=[1, 2], alphas=[1, -1], op="clamp", positions="1:"),
    "Capture": pb.CaptureRequest(
        prompts=PROMPTS, steers=[STEER], layers=[1], positions="1:", window=3, project=["held"]
    ),
    "Generate": pb.GenerateRequest(prompt=CHAT, steers=[STEER], monitors=[{"vector": "held", "layer": 2}], **SAMPLING),
}


def harmed(data, count, within=None):
    """Yields `count` copies of the data, each changed in one or two places among its first `within` bytes."""
    rng = random.Random(len(data))
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.randint(1, 2)):
            offset = rng.randrange(len(changed[:within]))
            new_byte = rng.choice([0, 0x7F, 0xFF, ord("9"), rng.randrange(256)])
            replaced_count = rng.choice([1, 1, 1, 1, 0, 4])  # so that the data sometimes grows or shrinks
            changed[offset : offset + replaced_count] = [new_byte]
        yield bytes(changed)


def outcome(call, request):
    try:
        reply = call(request)
        if isinstance(reply, grpc.Call):  # a stream, which fails only when it is read
            list(reply)
    except grpc.RpcError as error:
        assert error.code() in REFUSALS, (request, error)
        return "refused"
    return "answered"


@pytest.mark.parametrize("method", REQUESTS)
def test_a_harmed_request(stub, client, reference, method):
    requests = []
    for data in harmed(REQUESTS[method].SerializeToString(), 500):
        with suppress(DecodeError):  # gRPC itself refuses these
            requests.append(type(REQUESTS[method]).FromString(data))
    assert {outcome(getattr(stub, method), request) for request in requests} == {"answered", "refused"}
    assert_scores_equal(client.score(["a cat"], [" 1"]).row(0, named=True), reference.logprobs("a cat", [" 1"]))


def test_a_harmed_upload(stub, vectors):
    uploads = (iter([pb.PutVectorsRequest(chunk=data)]) for data in harmed(vectors._to_bytes(), 300, within=200))
    assert {outcome(stub.PutVectors, upload) for upload in uploads} == {"answered", "refused"}


def test_harmed_labels_in_a_dump(stub):
    def dump(number, labels):
        yield pb.DumpRequest(header={"name": f"harmed{number}", "rows": 2, "capture": {"layers": [0]}})
        yield pb.DumpRequest(prompts={"prompts": PROMPTS[:2], "labels": labels})

    valid = wire.table_bytes(label_table({"kind": ["a", "b"], "size": [1, 2]}, 2))
    outcomes = {outcome(stub.Dump, dump(number, labels)) for number, labels in enumerate(harmed(valid, 150))}
    assert outcomes == {"answered", "refused"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".safetensors", ".gguf", ".npy", ".pt"])
def test_a_harmed_vector_file(tmp_path, suffix):
    path = tmp_path / f"v{suffix}"
    rows = np.vstack([np.zeros(8), np.ones((3, 8))]).astype(np.float32)
    writers = {
        ".safetensors": lambda: sl.Vectors({"v": rows}).save(path),
        ".gguf": lambda: write_gguf(path, rows, "llama", {}),
        ".npy": lambda: np.save(path, rows),
        ".pt": lambda: torch.save(torch.from_numpy(rows), path),
    }
    writers[suffix]()
    outcomes = set()
    for data in harmed(path.read_bytes(), 300):
        path.write_bytes(data)
        try:
            vectors = sl.Vectors.load(path)
        except sl.SteerlineError as error:
            assert path.name in str(error)
            outcomes.add("refused")
        else:
            assert all(np.isfinite(vector).all() for vector in vectors.values())
            outcomes.add("read")
    assert outcomes == {"read", "refused"}
