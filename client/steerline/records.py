"""What a server says about itself, and about a prompt."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Info:
    """The fields of the proto's InfoResponse."""

    model: str
    revision: str
    layers: int
    hidden: int
    dtype: str
    engine: str
    path: str
    device: str
    limits: dict[str, int]
    vectors: dict[str, list[int]]  # those that the server started with, and the layers at which each has a row
    vectors_hash: str
    fingerprint: str


@dataclass(frozen=True, slots=True)
class Tokens:
    count: int  # the prompt's length or, given choices, the context's
    choice_tokens: list[int]  # each choice's length
    token_ids: list[int]  # with `pieces=True`
    pieces: list[str]
    too_long: bool  # the server would refuse to run it
