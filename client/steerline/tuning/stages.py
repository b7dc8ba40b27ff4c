"""What each stage of a search has made, kept in a folder so that the same call resumes it."""

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from steerline_data.errors import SteerlineError
from steerline_data.files import atomic_write, writing
from steerline_data.store.folder import locked
from steerline_data.tuned.description import DESCRIPTION, SEARCH
from steerline_data.vectors import Vectors

_SETTINGS = "settings.json"


class Stages:
    """Makes each stage's result, unless its folder has it. Without a folder, nothing is kept."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    async def table(self, name: str, make: Callable[[], Awaitable[pl.DataFrame]]) -> pl.DataFrame:
        if self._folder is None:
            return await make()
        path = self._folder / f"{name}.parquet"
        if not path.exists():
            table = await make()
            with atomic_write(path) as partial, partial.open("wb") as file:
                table.write_parquet(file)
        try:
            return pl.read_parquet(path.read_bytes())
        except (pl.exceptions.PolarsError, OSError) as error:
            raise SteerlineError(f"{path} is damaged ({error}); delete {self._folder} to search again") from None

    async def vectors(self, name: str, make: Callable[[], Awaitable[Vectors]]) -> Vectors:
        if self._folder is None:
            return await make()
        path = self._folder / f"{name}.safetensors"
        if not path.exists():
            (await make()).save(path)
        return Vectors.load(path)


@contextmanager
def open_stages(out: Path | None, settings: Mapping[str, object]) -> Iterator[Stages]:
    """Gives the stages under `out`, for one writer at a time. It refuses those of a search with other settings."""
    if out is None:
        yield Stages(None)
        return
    folder = out / SEARCH
    if (out / DESCRIPTION).exists() and not (folder / _SETTINGS).exists():
        raise SteerlineError(f"{out} holds a saved steer, which a search would replace; choose a new folder")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        _check_or_record(folder, json.loads(json.dumps(settings)))  # as they will be read back
        yield Stages(folder)


def _check_or_record(folder: Path, settings: Mapping[str, object]) -> None:
    path = folder / _SETTINGS
    if not path.exists():
        if any(folder.glob("[!.]*")):
            raise SteerlineError(f"{folder} holds something else; move that away, or choose a new folder")
        with atomic_write(path) as partial:
            partial.write_text(json.dumps(settings, indent=2))
        return
    try:
        recorded = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise SteerlineError(f"{path} is damaged ({error}); delete {folder} to search again") from None
    for name, value in settings.items():
        if recorded.get(name) != value:
            raise SteerlineError(
                f"{folder.parent} holds a search with another {name}: {recorded.get(name)!r:.100}, and not "
                f"{value!r:.100}; choose a new folder"
            )
