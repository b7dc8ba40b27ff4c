"""The first screen's examples."""

from importlib.resources import files
from typing import NamedTuple

import yaml

from steerline_play.work.contrast import Lists


class Example(NamedTuple):
    name: str
    title: str
    question: str  # for a chat model
    opening: str  # for a base model
    wanted: list[str]
    unwanted: list[str]

    def lists(self) -> Lists:
        return Lists("\n".join(self.wanted), "\n".join(self.unwanted))


EXAMPLES = [Example(**fields) for fields in yaml.safe_load(files(__package__).joinpath("examples.yaml").read_bytes())]
