"""Reading YAML that a user wrote."""

from collections.abc import Hashable
from pathlib import Path

import yaml

from steerline_data.errors import SteerlineError

_DEEPEST = 20
_MOST_REPEATED = 1_000_000
"""The most characters that aliases may stand for, in all."""
_CHARACTERS_PER_NODE = 20
"""What a value counts for besides its text, so that empty ones are not free."""


class _Loader(yaml.BaseLoader):
    """Leaves every value a string for the schema to convert, so that the labels Yes and No do not become booleans."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        seen = set()
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for key in keys:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> object:
    try:
        data = path.read_bytes()
        _check_expansion(data, path)
        return yaml.load(data, _Loader)
    except OSError as error:
        raise SteerlineError(f"{path}: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        cause = f"{error.reason}, at position {error.position}"
        raise SteerlineError(f"{path} cannot be decoded ({cause}); save it as plain text in UTF-8") from None
    except yaml.YAMLError as error:
        raise SteerlineError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _check_expansion(data: bytes, path: Path) -> None:
    """Measures the document from the parser's events, before anything is built or any alias is followed."""
    size = 0  # in characters so far, with every alias written out
    repeated = 0  # the part of that size which aliases stand for
    anchored: dict[str | None, int] = {}  # the size of what each anchor names
    opened: list[tuple[str | None, int]] = []  # each open list or mapping's anchor, and the size before it
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            size += _CHARACTERS_PER_NODE
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = size - before
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = _CHARACTERS_PER_NODE + len(event.value)
            size += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += anchored.get(event.anchor, 0)
            repeated += anchored.get(event.anchor, 0)
        where = f"{path}, line {event.start_mark.line + 1}" if event.start_mark else path
        if len(opened) > _DEEPEST:
            raise SteerlineError(f"{where}: it is nested over {_DEEPEST} levels deep; check its brackets and indents")
        if repeated > _MOST_REPEATED:
            raise SteerlineError(
                f"{where}: its aliases (*name) repeat over {_MOST_REPEATED:,} characters; use fewer of them"
            )
