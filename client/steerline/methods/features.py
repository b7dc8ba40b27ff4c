"""What an SAE's features mean: where each is active in a dump, and the tokens that it promotes."""

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

from steerline import wire
from steerline.methods.common import Folder, Methods
from steerline.methods.lens import lens_table
from steerline.records import Info
from steerline.runner import checks
from steerline.v1 import steerline_pb2 as pb
from steerline_data.errors import SteerlineError
from steerline_data.features import dumps
from steerline_data.features.contexts import context_of
from steerline_data.features.peaks import REACH, Peak, PeakSearch
from steerline_data.features.record import Feature
from steerline_data.features.report import Features
from steerline_data.features.stretches import Stretch, stretches
from steerline_data.features.totals import Totals
from steerline_data.field_types import FeatureIndex, WholeNumber
from steerline_data.sae import Sae, feature_name
from steerline_data.store.manifest import Manifest
from steerline_data.store.results import Results, load
from steerline_data.validation import list_of, record, refusal, such_that

_TOP_FEATURES = 10  # which are described where none is named
_PROMOTED_TOKENS = 10
_TOKENS_PER_CALL = 4096  # whose text is asked for
_FeatureList = Annotated[
    Sequence[int],
    list_of(FeatureIndex, "whole numbers"),
    such_that(len),
    refusal("features lists none; name some, or leave it out for the dump's top ones"),
]


@record()
class _Asked:
    features: _FeatureList | None
    examples: Annotated[WholeNumber, Field(ge=1), refusal("examples must be a whole number from 1, not {given!r:.40}")]
    sae: Annotated[Sae | None, refusal("sae must be an Sae, as Sae.load returns; not {given!r:.60}")]


class _Promoted(NamedTuple):
    tokens: dict[int, tuple[str, ...]]  # by feature
    notes: list[str]  # say why any are missing


class FeatureMethods(Methods):
    async def features(
        self,
        results: Results | Folder,
        features: Sequence[int] | None = None,
        examples: int = 10,
        *,
        sae: Sae | None = None,
    ) -> Features:
        """Describes features from a dump of them, by default the ten with the highest mean activation.

        Each gets up to `examples` of its strongest contexts. The tokens that it promotes take the dump's SAE: give
        `sae`, unless the server holds it. The dump is read twice, and may be far larger than memory.
        """
        asked = _Asked(features, examples, sae)
        dump = load(results) if isinstance(results, str | os.PathLike) else results
        dumps.check_has_features(dump)
        info = await self.runner.info()
        checks.check_server(info)
        dumps.check_model(dump.manifest, info.model, info.revision)
        if sae:
            await asyncio.to_thread(dumps.check_sae, dump.manifest, sae, asked.features or ())

        totals = Totals()
        await _read(dump, totals.add)
        dumps.check_has_contexts(dump.manifest, totals)
        numbers = list(dict.fromkeys(asked.features or totals.top(_TOP_FEATURES)))
        if not numbers:
            raise SteerlineError("no feature is active in this dump; was its SAE made for this model, site and layer?")
        promoted = await self._promoted(info, dump.manifest, sae, numbers)

        search = PeakSearch({number: totals.max(number) for number in numbers}, asked.examples)
        await _read(dump, search.add)
        peaks = [peak for number in numbers for peak in (*search.strongest(number), *search.middling(number))]
        spellings = await self._spellings(info, peaks)

        described = [
            Feature(
                number=number,
                active=totals.count(number),
                share=totals.count(number) / totals.tokens,
                mean=totals.mean(number),
                max=totals.max(number),
                promotes=promoted.tokens.get(number),
                strongest=tuple(context_of(peak, spellings) for peak in search.strongest(number)),
                middling=tuple(context_of(peak, spellings) for peak in search.middling(number)),
            )
            for number in numbers
        ]
        notes = [*dumps.notes(dump.manifest, totals), *promoted.notes]
        numbers_were_checked = sae is not None or bool(promoted.tokens)
        if not numbers_were_checked and not all(feature.active for feature in described):
            notes.append("A feature that is never active may be one that the SAE lacks; give the SAE to check that.")
        return Features(described, dumps.title(dump), notes)

    async def _promoted(self, info: Info, manifest: Manifest, sae: Sae | None, numbers: Sequence[int]) -> _Promoted:
        """Returns the lens of the features' decoder rows, where it is certain that they are of the dump's own SAE."""
        if not dumps.identifies_its_sae(manifest):
            return _without_tokens("a dump of format 2 does not identify its SAE; make the dump again")
        if "lens" not in info.readouts:
            return _without_tokens(f"the {info.engine} engine has no lens for this model; use the torch engine")
        name = sae.name if sae else manifest.sae_name
        sets = [sae] if sae else []
        checks.check_sets(info, sets)
        request = pb.LensRequest(
            vectors=[feature_name(name, number) for number in numbers],
            tokens=_PROMOTED_TOKENS,
            vector_sets=[sae.hash] if sae else _sets_to_hold(info, manifest),
        )
        try:
            table = await lens_table(self.runner.connection, request, sets)
        except SteerlineError as error:
            if sae or not str(error).startswith(wire.VECTOR_SET_NOT_FOUND):
                raise
            return _without_tokens(f"that takes the dump's SAE, {name!r}; give it as sae=, or with --sae NAME=PATH")
        top_tokens = table["top_tokens"].to_pylist()  # [features, tokens]; none for a row that the lens cannot read
        tokens = {number: tuple(top) for number, top in zip(numbers, top_tokens, strict=True) if top}
        if not tokens:
            return _without_tokens("a decoder row of this SAE is no direction of the residual stream")
        return _Promoted(tokens, [])

    async def _spellings(self, info: Info, peaks: Sequence[Peak]) -> dict[int, bytes]:
        """Returns the UTF-8 of each token in the peaks' contexts, by its id."""
        token_ids = sorted({token_id for peak in peaks for token_id in peak.token_ids})
        spellings: dict[int, bytes] = {}
        for start in range(0, len(token_ids), _TOKENS_PER_CALL):
            prompt = pb.Prompt(token_ids=token_ids[start : start + _TOKENS_PER_CALL])
            request = pb.TokenizeRequest(prompts=[prompt], pieces=True)
            reply = await self.runner.connection.unary("Tokenize", request, info.fingerprint)
            [tokens] = reply.results
            spellings.update(zip(tokens.token_ids, tokens.piece_bytes, strict=True))
        return spellings


async def _read(dump: Results, add: Callable[[Stretch], None]) -> None:
    """Gives `add` each stretch. The work is off the event loop, and can be cancelled between two stretches."""
    remaining = stretches(dump, REACH)
    while stretch := await asyncio.to_thread(next, remaining, None):
        await asyncio.to_thread(add, stretch)


def _sets_to_hold(info: Info, manifest: Manifest) -> list[str]:
    """Returns the hashes of the sets that the server must hold for the SAE of the dump's name to be the dump's own.

    A manifest lists the hashes of all the sets that its job could draw on, and not which is the SAE. If the server
    started with none but those, its SAE of that name is the dump's. Otherwise it must have them all.
    """
    recorded = set(manifest.set_hashes)
    if manifest.sae_name in info.saes and recorded.issuperset(info.vectors_hash.split("+")):
        return []
    return sorted(recorded)


def _without_tokens(reason: str) -> _Promoted:
    return _Promoted({}, [f"The promoted tokens are left out: {reason}."])
