"""A result with the time that it took."""

import time
from typing import NamedTuple


class Timed(NamedTuple):
    result: object
    seconds: float


def timed(work, *args, **kwargs):
    """Calls `work`, and returns its result and its seconds."""
    began = time.perf_counter()
    result = work(*args, **kwargs)
    return Timed(result, time.perf_counter() - began)
