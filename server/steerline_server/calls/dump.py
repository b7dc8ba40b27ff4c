"""Dump: a capture that the server writes to its own disk."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import ExitStack, aclosing, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from steerline_data.errors import CannotWrite, SteerlineError
from steerline_data.files import in_thread
from steerline_data.labels import with_labels
from steerline_data.prompt import Prompt
from steerline_data.specs import CaptureSpec
from steerline_data.store.folder import Store
from steerline_data.store.manifest import Manifest, has_shards
from steerline_server.calls.capture import capture
from steerline_server.calls.common import Backend, Request
from steerline_server.scheduling.chunks import Usage

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
Batch = tuple[list[Prompt], pa.Table | None]  # prompts and their labels
Shards = AsyncIterator[tuple[range, Batch]]


@dataclass(frozen=True)
class Destination:
    name: str
    rows: int
    input_hash: str
    vectors_hash: str
    skipped: dict[int, str]


async def dump(
    backend: Backend,
    to: Destination,
    request: Request,
    reading: CaptureSpec,
    batches: AsyncIterator[Batch],
    usage: Usage,
) -> AsyncGenerator[int]:
    """Writes the shards that the folder lacks, and yields the number of prompts done."""
    with ExitStack() as opened:
        folder, manifest = await asyncio.to_thread(_find, backend, to, request, reading)
        stores: list[Store] = []

        def open_store() -> None:  # which reads the finished shards through
            with _refusal():
                stores.append(opened.enter_context(closing(Store(folder, manifest))))

        await in_thread(open_store)
        [store] = stores
        missing = set(store.missing())
        async for rows, (prompts, labels) in _by_shard(batches, store.manifest):
            if rows in missing:
                part = replace(request, prompts=prompts, rows=store.manifest.kept(rows))
                with ExitStack() as stack:
                    file = stack.enter_context(store.shard(rows))
                    async with aclosing(capture(backend, part, reading, usage)) as stream:
                        async for progress in stream:
                            if progress.table is not None:
                                await in_thread(file.write, with_labels(progress.table, labels, part.rows))
                            yield min(rows.start + progress.prompts_done, rows.stop - 1)
                    await in_thread(stack.pop_all().close)
            yield rows.stop
        store.finish()


def _find(backend: Backend, to: Destination, request: Request, reading: CaptureSpec) -> tuple[Path, Manifest]:
    """The folder, and the manifest that the call asks for."""
    if backend.data_dir is None:
        raise CannotWrite("this server has no --data-dir; start it with one, or write to your own disk with --out")
    if not _NAME.fullmatch(to.name):
        raise SteerlineError(f"name {to.name!r} must be letters, digits, '.', '_' and '-', from a letter or digit")
    if to.rows <= len(to.skipped) or not all(0 <= row < to.rows for row in to.skipped):
        raise SteerlineError("rows must say how many rows the input has, and skipped may list only some of them")
    backend.limits.check("dump_prompts", to.rows, "prompts", "dump them in parts")
    folder: Path = backend.data_dir / to.name
    if any(path.is_symlink() for path in (folder, *folder.glob("*"))):
        raise CannotWrite(f"{to.name!r} is a link, or holds one; choose another name")
    if not to.input_hash and has_shards(folder):
        raise CannotWrite(f"{to.name!r} exists, and without an input_hash it cannot be resumed; choose another name")
    model = backend.model
    manifest = Manifest(
        kind="dump",
        model=model.model,
        revision=model.revision,
        dtype=model.dtype,
        engine=model.engine,
        architecture=model.architecture,
        model_layers=model.layers,
        request=replace(
            reading, steers=request.steers, template_options=request.template_options, bos=request.bos
        ).describe(model.layers),
        input_hash=to.input_hash,
        vectors_hash=to.vectors_hash,
        model_heads=model.heads * (reading.site == "heads"),
        rows=to.rows,
        skipped=to.skipped,
    )
    return folder, manifest


@contextmanager
def _refusal() -> Iterator[None]:
    """What is wrong with the folder is a failed precondition, and no fault in the request."""
    try:
        yield
    except SteerlineError as error:
        raise CannotWrite(str(error)) from None


async def _by_shard(batches: AsyncIterator[Batch], manifest: Manifest) -> Shards:
    shards, expected = deque(manifest.shards()), manifest.rows - len(manifest.skipped)
    held: list[Prompt] = []
    held_labels = None
    came = 0
    async for prompts, labels in batches:
        if any(prompt.choices for prompt in prompts):
            raise SteerlineError("a dump's prompts cannot have choices")
        if came + len(prompts) > expected:
            raise SteerlineError(f"the header announced {expected} prompts, and more came")
        if labels is not None and len(labels) != len(prompts):
            raise SteerlineError(f"labels has {len(labels)} rows for {len(prompts)} prompts")
        if came and getattr(labels, "schema", None) != getattr(held_labels, "schema", None):
            raise SteerlineError("labels must have the same columns in every message")
        came += len(prompts)
        held += prompts
        held_labels = labels if held_labels is None else pa.concat_tables([held_labels, labels])
        while shards and len(held) >= (size := len(manifest.kept(shards[0]))):
            yield shards.popleft(), (held[:size], held_labels)
            held, held_labels = held[size:], None if held_labels is None else held_labels.slice(size)
    if came < expected:
        raise SteerlineError(f"the header announced {expected} prompts, and only {came} came")
