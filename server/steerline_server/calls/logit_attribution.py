"""LogitAttribution: what the embedding, each head and each MLP add directly to a difference of logits."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

import numpy as np
import pyarrow as pa

from steerline_data import schemas
from steerline_data.errors import SteerlineError, error_context
from steerline_data.specs import LogitAttributionSpec
from steerline_server.calls.common import Backend, NextRows, Request
from steerline_server.calls.prompts import CheckedPrompt, check_prompts, key_columns
from steerline_server.calls.score import Scores, low_mass_warning
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.base import FLOAT32_BYTES
from steerline_server.engines.readouts.choices import Choices
from steerline_server.engines.readouts.logit_attribution import DirectEffects, LogitAttribution
from steerline_server.scheduling.chunks import Usage


async def logit_attribution(
    backend: Backend, spec: LogitAttributionSpec, request: Request, usage: Usage
) -> AsyncGenerator[NextRows]:
    backend.model.require("logit_attribution")
    prompts = await asyncio.to_thread(check_prompts, backend, spec, request)
    items = [_item(backend.model, prompt) for prompt in prompts]
    parts = _parts(backend.model)
    done = 0
    warned = False
    async with aclosing(backend.scheduler.run(items, usage)) as stream:
        async for outputs in stream:
            tables = []
            warning = ""
            for output in outputs:
                prompt = prompts[done]
                scores = Scores.of(prompt, output)
                if not warned and (warning := low_mass_warning(backend, prompt, output, scores)):
                    warned = True
                tables.append(_table(prompt, parts, output.of(DirectEffects)))
                done += 1
            yield NextRows(pa.concat_tables(tables).combine_chunks(), done, warning)


def _item(model: ModelInfo, prompt: CheckedPrompt) -> Item:
    with error_context(str(prompt)):
        if len(prompt.choices) < 2:
            raise SteerlineError("a difference of logits needs two choices or more")
        for number, choice in enumerate(prompt.choices):
            if len(choice) > 1:
                raise SteerlineError(
                    f"its choice {number} is {len(choice)} tokens, and only one token has a logit; give a choice's "
                    "first token, or words of one token"
                )
    held_bytes = FLOAT32_BYTES * model.layers * (model.site_widths["heads"] + model.hidden)
    tokens = tuple(token for [token] in prompt.choices)
    attribution = LogitAttribution(len(prompt.context) - 1, tokens, held_bytes)
    return Item(prompt.context, CaseList([prompt.case]), (attribution, Choices(prompt.choices)))


def _parts(model: ModelInfo) -> pa.Table:
    """Returns the columns that name a prompt's rows, in the order in which the parts add to the stream."""
    records: list[dict[str, object]] = [{"site": "resid_pre", "layer": 0}]
    for layer in range(model.layers):
        records += [{"site": "heads", "layer": layer, "head": head} for head in range(model.heads)]
        records.append({"site": "mlp_out", "layer": layer})
    records += [{"site": "bias"}, {"site": "steers"}]
    return pa.Table.from_pylist(records, schemas.LOGIT_ATTRIBUTION).select(["site", "layer", "head"])


def _table(prompt: CheckedPrompt, parts: pa.Table, effects: DirectEffects) -> pa.Table:
    by_layer = np.column_stack([effects.heads, effects.mlps])  # [layers, heads + 1]
    last_rows = [effects.biases, effects.rest] if prompt.case else [effects.biases + effects.rest]
    effect = np.concatenate([[effects.embedding], by_layer.ravel(), last_rows])
    named = parts.slice(0, len(effect))  # without the row of the steers, if it has none
    columns = {**key_columns([prompt], len(effect)), **dict(zip(named.column_names, named.columns, strict=True))}
    return pa.table({**columns, "effect": effect}, schemas.LOGIT_ATTRIBUTION)
