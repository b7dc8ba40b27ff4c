"""The method `train`."""

import asyncio
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

from steerline import wire
from steerline.methods.common import Methods
from steerline.records import Info
from steerline.runner import checks
from steerline.runner.block import Prompts
from steerline.runner.given import Given, read_given
from steerline.runner.task import OnProgress
from steerline.trained import Trained, origin_of
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError, error_context
from steerline_data.layers import LayerSpec
from steerline_data.prompt import EmptyRow, Prompt, PromptLike
from steerline_data.specs import TemplateOptions
from steerline_data.training import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_LEARNING_RATE,
    DEFAULT_POSITIONS,
    DEFAULT_STEPS,
    TrainSpec,
)
from steerline_data.vectors import Vectors


class _Sides(NamedTuple):
    wanted: Given
    unwanted: Given  # which has no rows, unless the examples are pairs

    @property
    def kept(self) -> list[int]:
        """The numbers of the examples that are sent: those with no empty row."""
        sides = [side.rows for side in (self.wanted, self.unwanted) if side.rows]
        examples = enumerate(zip(*sides, strict=True))
        return [number for number, rows in examples if not any(isinstance(row, EmptyRow) for row in rows)]


class TrainingMethods(Methods):
    async def train(
        self,
        examples: Prompts | Iterable[Sequence[PromptLike]],
        *,
        layers: LayerSpec | None = None,
        name: str = "trained",
        positions: str = DEFAULT_POSITIONS,
        steps: int = DEFAULT_STEPS,
        learning_rate: float = DEFAULT_LEARNING_RATE,
        batch_size: int = DEFAULT_BATCH_SIZE,
        held_out: float | None = None,
        seed: int = 0,
        template_options: TemplateOptions = None,
        bos: bool = False,
        progress: OnProgress | None = None,
    ) -> Trained:
        """Returns a vector under which the examples' replies are likely, with a row for each of the `layers`.

        Examples are prompts that have a reply, or pairs of a wanted and an unwanted one. `progress` counts steps.
        """
        spec = TrainSpec(
            layers=layers,
            positions=positions,
            steps=steps,
            learning_rate=learning_rate,
            batch_size=batch_size,
            held_out=held_out,
            seed=seed,
            template_options=template_options,
            bos=bos,
        )
        Vectors({name: {0: [1.0]}})  # which refuses a bad name before the work, and not after it
        sides = await asyncio.to_thread(_read_sides, examples)
        if not sides.kept:
            raise SteerlineError("there are no examples")
        info = await self.runner.info()
        checks.check_server(info)
        checks.check_padding(info, [*sides.wanted.unmasked, *sides.unwanted.unmasked])
        request = _request(spec, sides, info.layers)

        async def attempt() -> list[pb.TrainResponse]:
            received = []
            stream = self.runner.connection.stream("Train", lambda: request, fingerprint=info.fingerprint)
            async with aclosing(stream) as replies:
                async for reply in replies:
                    received.append(reply)
                    if progress and reply.HasField("step"):
                        progress(reply.step.step, spec.steps)
            return received

        trained = _trained(await self.runner.connection.retry(attempt), name, spec, info, sides.kept)
        if progress:
            progress(spec.steps, spec.steps)  # it may have stopped early
        return trained


def _read_sides(examples: object) -> _Sides:
    if isinstance(examples, Iterator):  # which can be read only once
        examples = list(examples)
    if isinstance(examples, list | tuple) and any(map(_is_pair, examples)):
        pairs = [(example, example) if isinstance(example, EmptyRow) else example for example in examples]
        if not all(map(_is_pair, pairs)):
            raise SteerlineError("some examples are pairs and some are not; give only pairs, or only prompts")
        wanted = read_given([pair[0] for pair in pairs], "wanted prompt")
        return _Sides(wanted, read_given([pair[1] for pair in pairs], "unwanted prompt"))
    return _Sides(read_given(examples, "example"), Given([], []))


def _is_pair(example: object) -> bool:
    """Tells a pair of prompts from one prompt that is a list of two messages, or of two token ids."""
    if not isinstance(example, list | tuple) or len(example) != 2:
        return False
    return all(isinstance(side, Prompt | EmptyRow | str | list | tuple) for side in example)


def _request(spec: TrainSpec, sides: _Sides, layers: int) -> pb.TrainRequest:
    fields = spec.describe(layers)
    fields["template_options"] = json.dumps(spec.template_options, ensure_ascii=False) if spec.template_options else ""
    fields["prompts"] = _messages(sides.wanted, sides.kept, layers)
    if sides.unwanted.rows:
        fields["unwanted"] = _messages(sides.unwanted, sides.kept, layers)
    request = wire.message_of(pb.TrainRequest, fields)
    if request.ByteSize() > wire.MESSAGE_BYTES:
        raise SteerlineError(
            f"the examples take {request.ByteSize()} bytes, and a request holds {wire.MESSAGE_BYTES}; give fewer, as "
            "--sample N does"
        )
    return request


def _messages(given: Given, kept: Sequence[int], layers: int) -> list[pb.Prompt]:
    """Leaves out the prompts' choices, which a file may have for another use."""
    messages = []
    for number in kept:
        row = given.rows[number]
        assert isinstance(row, Prompt)
        with error_context(f"example {number}"):
            messages.append(wire.prompt_to_wire(replace(row, choices=(), values=()), layers))
    return messages


def _trained(
    replies: Sequence[pb.TrainResponse], name: str, spec: TrainSpec, info: Info, kept: Sequence[int]
) -> Trained:
    import polars as pl

    steps = [reply.step for reply in replies if reply.HasField("step")]
    rows = [reply.row for reply in replies if reply.HasField("row")]
    records = [wire.set_fields(step, "loss", "held_out_loss") | {"step": step.step} for step in steps]
    history = pl.DataFrame(records, schema={"step": pl.Int32, "loss": pl.Float64, "held_out_loss": pl.Float64})
    kept_step = rows[0].kept_step
    metadata = origin_of(info, spec) | {
        "method": f"trained for {kept_step} steps, {spec.positions}",
        "positions": spec.positions,
    }
    by_layer = {row.layer: list(row.values) for row in rows}
    held_out = [kept[place] for place in steps[0].held_out]
    return Trained(name, by_layer, metadata, spec.positions, history, kept_step, held_out)
