"""A gRPC server that refuses in a set order, which a real one does only by chance."""

import asyncio

import grpc
import pytest
from grpc_status import rpc_status

import steerline as sl
from steerline.connection import Connection
from steerline.v1 import steerline_pb2 as pb
from steerline.v1 import steerline_pb2_grpc as services
from steerline_server.errors import VectorSetNotFound
from steerline_server.limits import Busy
from steerline_server.transport.grpc.errors import status_of

MISSING = VectorSetNotFound("the set is missing")
BUSY = Busy("the queue is full")


class Refusing(services.SteerlineServiceServicer):
    def __init__(self, refusals):
        self.refusals = list(refusals)
        self.uploads = 0

    async def PutVectors(self, requests, context):
        self.uploads += len([request async for request in requests])
        return pb.PutVectorsResponse()

    async def Score(self, request, context):
        if self.refusals:
            await context.abort_with_status(rpc_status.to_status(status_of(self.refusals.pop(0))))
        return pb.ScoreResponse()


async def score(service, vectors):
    server = grpc.aio.server()
    services.add_SteerlineServiceServicer_to_server(service, server)
    port = server.add_insecure_port("127.0.0.1:0")
    connection = Connection(f"127.0.0.1:{port}")
    await server.start()
    try:
        return [reply async for reply in connection.stream("Score", pb.ScoreRequest, [vectors])]
    finally:
        await connection.close()
        await server.stop(None)


def test_a_set_that_is_forgotten_during_each_back_off_is_uploaded_each_time(vectors):
    service = Refusing([MISSING, BUSY] * 4 + [MISSING])
    assert len(asyncio.run(score(service, vectors))) == 1
    assert service.uploads == 5


def test_a_server_that_never_keeps_the_set_is_given_up_on(vectors):
    with pytest.raises(sl.SteerlineError, match="the set is missing"):
        asyncio.run(score(Refusing([MISSING] * 100), vectors))
