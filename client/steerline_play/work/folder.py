"""The folder that the page was started in. Every path that the page reads or writes is checked here."""

import asyncio
import hashlib
import os
import re
from collections import defaultdict, deque
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import steerline as sl

OWN = PurePosixPath("steerline-play")  # the subfolder for what the page makes
MOST_LISTED = 200
_DEEPEST = 3  # levels of subfolders
_MOST_VISITED = 5000  # folders and Parquet files, since the page may be started in a home folder
_LONGEST_LABEL = 32


class Stored(NamedTuple):
    path: str  # from the folder, with / between its parts
    kind: str  # as `sl.stored_kind` names it


class Listing(NamedTuple):
    entries: list[Stored]
    is_whole: bool  # false if the search ended at a limit


def own_path(label: str, identity: str) -> PurePosixPath:
    """Returns a path such as `steerline-play/pirate-3fa9c1d2e07b`, which differs for each `identity`."""
    words = re.findall(r"[a-z0-9]+", label.lower())
    readable = "-".join(words)[:_LONGEST_LABEL].rstrip("-") or "unnamed"
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    return OWN / f"{readable}-{digest}"


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.writers: defaultdict[PurePosixPath, asyncio.Lock] = defaultdict(asyncio.Lock)  # one at a time for a path

    def inside(self, path: str | PurePosixPath) -> Path:
        """Returns the full path, unless it leads out of the folder, or holds what cannot be read safely."""
        full = self.root / path
        self._check_inside(full)
        for parent, folders, files in os.walk(full):
            for name in [*folders, *files]:
                self._check_inside(Path(parent, name))
            if any(Path(parent, name).is_symlink() for name in folders):  # whose own links this walk would not see
                raise sl.SteerlineError(f"{path} holds a link to a folder, and the page follows none")
            if odd := [name for name in files if not Path(parent, name).is_file()]:  # a pipe would never end
                raise sl.SteerlineError(f"{path} holds {odd[0]}, which is no plain file")
        return full

    def keep(self, vectors: sl.Vectors) -> PurePosixPath:
        """Saves the vectors where copied code can load them, and returns that path."""
        path = own_path(next(iter(vectors)), vectors.hash).with_suffix(".safetensors")
        full = self.inside(path)
        full.parent.mkdir(exist_ok=True)
        vectors.save(full)
        return path

    def listing(self) -> Listing:
        """Finds the stored results, level by level. It passes over hidden names and links."""
        entries: list[Stored] = []
        waiting = deque([self.root])
        visited = 0
        while waiting and visited < _MOST_VISITED and len(entries) < MOST_LISTED:
            path = waiting.popleft()
            visited += 1
            relative = path.relative_to(self.root)
            if kind := sl.stored_kind(path):
                entries.append(Stored(relative.as_posix(), kind))
            elif len(relative.parts) <= _DEEPEST:
                waiting.extend(_may_hold_results(path))
        return Listing(sorted(entries), is_whole=not waiting)

    def _check_inside(self, path: Path) -> None:
        if not Path(os.path.realpath(path)).is_relative_to(self.root):
            shown = os.path.relpath(path, self.root)
            raise sl.SteerlineError(f"{shown} leads outside the folder that the page was started in")


def _may_hold_results(folder: Path) -> list[Path]:
    """Returns a folder's subfolders and Parquet files. A file, or a folder that cannot be read, has none."""
    _, folders, files = next(os.walk(folder), ("", [], []))
    names = [*folders, *(name for name in files if name.endswith(".parquet"))]
    paths = [folder / name for name in sorted(names) if not name.startswith(".")]
    return [path for path in paths if not path.is_symlink()]
