"""Hashes of files' whole content, remembered for as long as a file stays untouched."""

import hashlib
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

_CHUNK_BYTES = 16 << 20  # hashed on a thread each. Part of every digest's definition.
_READS_PER_CHUNK = 32  # each small enough to stay in the CPU's cache
_THREADS = 16
_CLOCK_TICK_NS = 1_050_000_000  # some file systems keep whole seconds


class Stamp(NamedTuple):
    """A file's status, which any write changes: a program can set the mtime back, but not the ctime."""

    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def wait_for_next_tick(stamps: Iterable[Stamp]) -> None:
    """Waits until a write would change the stamps. A second one within a tick of the file system's clock would not."""
    remaining = max(stamp.ctime_ns for stamp in stamps) + _CLOCK_TICK_NS - time.time_ns()
    time.sleep(min(max(remaining, 0), _CLOCK_TICK_NS) / 1e9)


def file_digest(path: Path, stamp: Stamp) -> str:
    """Returns the file's hash. A large file's is kept in the user's cache, under its path and its stamp."""
    stamp_misses_writes = os.name == "nt"  # where ctime is the time of creation
    if stamp.size <= _CHUNK_BYTES or stamp_misses_writes:
        return _hash(path, stamp.size)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "steerline" / "digests"
    entry = cache / hashlib.sha256(repr((str(path), *stamp)).encode()).hexdigest()
    with suppress(OSError):
        known = entry.read_bytes()
        if len(known) == hashlib.sha256().digest_size:  # else it is half written
            return known.hex()
    digest = _hash(path, stamp.size)
    with suppress(OSError):  # without a cache, the next start hashes again
        if Stamp.of(path) == stamp:
            cache.mkdir(parents=True, exist_ok=True)
            entry.write_bytes(bytes.fromhex(digest))
    return digest


def _hash(path: Path, size: int) -> str:
    """Returns the SHA-256 of the SHA-256s of the file's chunks."""
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        chunks = pool.map(partial(_hash_chunk, path), range(0, size, _CHUNK_BYTES))
        return hashlib.sha256(b"".join(chunks)).hexdigest()


def _hash_chunk(path: Path, start: int) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_READS_PER_CHUNK):
            digest.update(file.read(_CHUNK_BYTES // _READS_PER_CHUNK))
    return digest.digest()
