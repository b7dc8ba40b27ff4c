"""Reading a vector file that a user has uploaded."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import steerline as sl

MOST_MEGABYTES = 64
MOST_BYTES = MOST_MEGABYTES * 2**20
TOO_LARGE = f"the file has over {MOST_MEGABYTES} MiB, which is the limit for an upload"
_MOST_VECTORS = 20  # in one file
_LONGEST_NAME = 200  # bytes


class Upload(NamedTuple):
    name: str
    content: bytes


def read_upload(upload: Upload, layers: str) -> sl.Vectors:
    """Returns the file's vectors. `layers`, unless it is empty, places bare rows, or else picks among the layers."""
    name = Path(upload.name).name  # a vector that has no name of its own gets its file's
    if name in ("", "..") or not name.isprintable() or len(name.encode()) > _LONGEST_NAME:
        raise sl.SteerlineError(f"the file's name {name!r:.60} cannot be used; give it a short and plain one")
    if len(upload.content) > MOST_BYTES:
        raise sl.SteerlineError(TOO_LARGE)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, name)
        path.write_bytes(upload.content)
        try:
            vectors = sl.Vectors.load(path, layers=layers.strip() or None)
        except sl.SteerlineError as error:
            message = str(error).replace(str(path), name)
            if "--layers" in message:
                message += ". Here, type them into “Only at layers”"
            raise sl.SteerlineError(message) from None
    if len(vectors) > _MOST_VECTORS:
        raise sl.SteerlineError(
            f"{name} has {len(vectors)} vectors, and the page takes {_MOST_VECTORS} at a time; "
            "pick one with `steerline vectors convert FROM TO --name NAME`"
        )
    if empty := [vector for vector in vectors if not vectors.layers(vector)]:
        raise sl.SteerlineError(f"vector {empty[0]!r} is zero at every layer")
    return vectors
