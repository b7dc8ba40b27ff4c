"""The call Lens, which reads vectors and SAEs' features as tokens."""

from collections.abc import Sequence
from contextlib import aclosing

import pyarrow as pa

from steerline import wire
from steerline.connection import Connection
from steerline.v1 import steerline_pb2 as pb
from steerline_data.sae import Sae
from steerline_data.vectors import Vectors


async def lens_table(connection: Connection, request: pb.LensRequest, sets: Sequence[Vectors | Sae]) -> pa.Table:
    """Returns all the call's rows. `sets` are uploaded if the server lacks them."""

    async def attempt() -> list[pa.Table]:
        async with aclosing(connection.stream("Lens", lambda: request, sets)) as replies:
            return [wire.table_from_wire(reply.arrow) async for reply in replies if reply.arrow]

    return pa.concat_tables(await connection.retry(attempt))
