"""Dump: a capture that the server writes to its own disk."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from steerline_data.errors import CannotWrite, SteerlineError
from steerline_data.files import in_thread
from steerline_data.labels import with_labels
from steerline_data.specs import CaptureSpec
from steerline_data.store.folder import Store
from steerline_data.store.manifest import Manifest, has_shards
from steerline_server.calls.capture import capture
from steerline_server.calls.common import AnyPrompt, Backend, Request
from steerline_server.scheduling.chunks import Usage

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


@dataclass(frozen=True)
class Destination:
    """The proto's DumpHeader describes the fields."""

    name: str
    rows: int
    input_hash: str
    vectors_hash: str
    skipped: dict[int, str]


class LabelledPrompts(NamedTuple):
    prompts: list[AnyPrompt]
    labels: pa.Table | None  # with a row for each prompt


class _ShardInput(NamedTuple):
    rows: range
    prompts: list[AnyPrompt]  # of the rows that are not skipped
    labels: pa.Table | None


async def dump(
    backend: Backend,
    spec: CaptureSpec,
    request: Request,
    destination: Destination,
    arriving: AsyncIterator[LabelledPrompts],
    usage: Usage,
) -> AsyncGenerator[int]:
    """Writes the shards that the folder lacks, and yields the number of prompts done. `request` has no prompts."""
    with ExitStack() as opened:
        folder = await asyncio.to_thread(_folder, backend, destination)
        store = await in_thread(_open_store, opened, folder, _manifest(backend, spec, destination))
        missing = set(store.missing())
        async for rows, prompts, labels in _by_shard(arriving, store.manifest):
            if rows in missing:
                shard_request = replace(request, prompts=prompts, rows=store.manifest.kept(rows))
                with ExitStack() as writing:
                    file = writing.enter_context(store.shard(rows))
                    async with aclosing(capture(backend, spec, shard_request, usage)) as stream:
                        async for results in stream:
                            if results.table is not None:
                                await in_thread(file.write, with_labels(results.table, labels, shard_request.rows))
                            # The shard's last row is done only when the shard is on disk.
                            yield min(rows.start + results.prompts_done, rows.stop - 1)
                    await in_thread(writing.pop_all().close)
            yield rows.stop
        store.finish()


def _folder(backend: Backend, destination: Destination) -> Path:
    """Returns the folder to write, if the server may write it."""
    name = destination.name
    if backend.data_dir is None:
        raise CannotWrite("this server has no --data-dir; start it with one, or write to your own disk with --out")
    if not _NAME.fullmatch(name):
        raise SteerlineError(f"name {name!r} must be letters, digits, '.', '_' and '-', from a letter or digit")
    skipped = destination.skipped
    if destination.rows <= len(skipped) or not all(0 <= row < destination.rows for row in skipped):
        raise SteerlineError("rows must say how many rows the input has, and skipped may list only some of them")
    backend.limits.check("dump_prompts", destination.rows, "prompts", "dump them in parts")
    folder = backend.data_dir / name
    if any(path.is_symlink() for path in (folder, *folder.glob("*"))):
        raise CannotWrite(f"{name!r} is a link, or holds one; choose another name")
    if not destination.input_hash and has_shards(folder):
        raise CannotWrite(f"{name!r} exists, and without an input_hash it cannot be resumed; choose another name")
    return folder


def _manifest(backend: Backend, spec: CaptureSpec, destination: Destination) -> Manifest:
    model = backend.model
    sites = model.sites(spec.layers, spec.site)
    if not spec.encode:  # "all" is recorded as the layers that have the site
        spec = replace(spec, layers=[site.layer for site in sites])
    return Manifest(
        kind="dump",
        model=model.model,
        revision=model.revision,
        dtype=model.dtype,
        engine=model.engine,
        architecture=model.architecture,
        model_layers=model.layers,
        request=spec.describe(model.layers),
        input_hash=destination.input_hash,
        vectors_hash=destination.vectors_hash,
        model_heads=model.by_layer.heads_at(sites[0].layer, spec.site),
        rows=destination.rows,
        skipped=destination.skipped,
    )


def _open_store(opened: ExitStack, folder: Path, manifest: Manifest) -> Store:
    """Reads the finished shards through. `opened` closes the store, even if the call is cancelled meanwhile."""
    try:
        return opened.enter_context(closing(Store(folder, manifest)))
    except SteerlineError as error:  # what is wrong with the folder is no fault in the request
        raise CannotWrite(str(error)) from None


async def _by_shard(arriving: AsyncIterator[LabelledPrompts], manifest: Manifest) -> AsyncIterator[_ShardInput]:
    """Regroups the prompts of the caller's messages. A shard's labels may go on past its prompts."""
    shards = deque(manifest.shards())
    expected = manifest.rows - len(manifest.skipped)
    arrived = 0
    held: list[AnyPrompt] = []
    held_labels: pa.Table | None = None
    async for prompts, labels in arriving:
        if any(prompt.choices for prompt in prompts):
            raise SteerlineError("a dump's prompts cannot have choices")
        if arrived + len(prompts) > expected:
            raise SteerlineError(f"the header announced {expected} prompts, and more came")
        if labels is not None and len(labels) != len(prompts):
            raise SteerlineError(f"labels has {len(labels)} rows for {len(prompts)} prompts")
        if arrived and _schema(labels) != _schema(held_labels):
            raise SteerlineError("labels must have the same columns in every message")
        arrived += len(prompts)
        held += prompts
        held_labels = labels if held_labels is None else pa.concat_tables([held_labels, labels])
        while shards:
            size = len(manifest.kept(shards[0]))
            if len(held) < size:
                break
            yield _ShardInput(shards.popleft(), held[:size], held_labels)
            held = held[size:]
            if held_labels is not None:
                held_labels = held_labels.slice(size)
    if arrived < expected:
        raise SteerlineError(f"the header announced {expected} prompts, and only {arrived} came")


def _schema(labels: pa.Table | None) -> pa.Schema | None:
    return None if labels is None else labels.schema
