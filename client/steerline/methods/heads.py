"""What heads attend to, and what they add to the answer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from steerline.methods.common import Folder, Job, Methods, corpus_of
from steerline.methods.options import SteeredOptions, TextOptions, check_keywords, only
from steerline.runner.block import Prompts
from steerline_data.layers import LayerSpec
from steerline_data.sites import HeadSpec
from steerline_data.specs import AttentionSpec, LogitAttributionSpec

if TYPE_CHECKING:
    import polars as pl


class HeadMethods(Methods):
    async def attention(
        self,
        prompts: Prompts,
        *,
        layers: LayerSpec = "all",
        heads: HeadSpec = (),
        positions: str = "last",
        keys: str | None = None,
        out: Folder | None = None,
        **options: Unpack[SteeredOptions],
    ) -> "pl.DataFrame":
        """Returns the `weights` with which each head attends from `positions` to every token up to there.

        With `keys`, which are positions too, it returns the sum of the weights on those, as `weight`.
        """
        check_keywords("attention", options, SteeredOptions)
        spec = AttentionSpec(
            layers=layers,
            heads=heads,
            positions=positions,
            keys=keys,
            steers=options.get("steers", ()),
            **only(TextOptions, options),
        )
        corpus = await corpus_of(prompts, options, out, scored=False)
        return await Job(self.runner, spec, corpus, options.get("vectors"), options).to_frame("attention", out)

    async def logit_attribution(
        self,
        prompts: Prompts,
        choices: Sequence[str] = (),
        *,
        out: Folder | None = None,
        **options: Unpack[SteeredOptions],
    ) -> "pl.DataFrame":
        """Returns what each head, each MLP and the embedding add to the first choice's logit less the others' mean."""
        check_keywords("logit_attribution", options, SteeredOptions)
        spec = LogitAttributionSpec(choices=choices, steers=options.get("steers", ()), **only(TextOptions, options))
        corpus = await corpus_of(prompts, options, out, pairs=not spec.choices)
        return await Job(self.runner, spec, corpus, options.get("vectors"), options).to_frame("logit_attribution", out)
