"""Stopping a job part of the way or damaging its folder, and seeing which shards a later job leaves alone."""


class Interrupted(Exception):
    pass


def stop_after(count):
    """Returns a `progress` function that interrupts the job once more than `count` prompts are done."""

    def progress(done, total):
        if done > count:
            raise Interrupted

    return progress


def shard_times(folder):
    """Returns when each of the folder's shards was written, by its name."""
    return {path.name: path.stat().st_mtime_ns for path in sorted(folder.glob("part-*.parquet"))}


def flip_a_bit(path):
    """Damages the middle of a file."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
