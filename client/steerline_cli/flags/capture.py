"""The flags that say which hidden states to read, and as what."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from steerline_cli.flags.prompts import PromptFlags
from steerline_data.sites import DEFAULT_SITE

if TYPE_CHECKING:
    import steerline as sl
    from steerline_data.specs import CaptureSpec

Layers = Annotated[str, Option("--layers", help="all, or a list such as 3,5-9.")]
SITES_HELP = "resid_pre, q, k, v, heads, attn_out, resid_mid, neurons, mlp_out or resid_post."
Site = Annotated[str, Option("--site", help=SITES_HELP)]
Heads = Annotated[str, Option("--heads", help="With --site heads, q, k or v: only these, such as 3,5-9.")]
Window = Annotated[int | None, Option("--window", help="Cut long documents into pieces of this many tokens.")]


@dataclass(frozen=True)
class ReadoutFlags:
    """What to write in place of the states themselves."""

    project: Annotated[
        list[str] | None, Option(metavar="NAME", help="Write projections on this vector, not states. May be repeated.")
    ] = None
    lens: Annotated[int | None, Option(metavar="N", help="Write the N tokens that each state promotes.")] = None
    encode: Annotated[str | None, Option(metavar="NAME", help="Write this SAE's active features.")] = None


@dataclass(frozen=True)
class CaptureFlags:
    layers: Layers = "all"
    site: Site = DEFAULT_SITE
    heads: Heads = ""
    positions: Annotated[
        str | None, Option(help="last, all, @span, or indices such as -2. Default: last; with --pool, all.")
    ] = None
    pool: Annotated[str | None, Option(help="mean: over the positions, without position 0 unless it is named.")] = None
    window: Window = None

    def spec(
        self, prompt_flags: PromptFlags, readout_flags: ReadoutFlags | None = None, steers: Sequence["sl.Steer"] = ()
    ) -> "CaptureSpec":
        from steerline_data.specs import CaptureSpec

        readout_flags = readout_flags or ReadoutFlags()
        return CaptureSpec(
            layers=self.layers,
            site=self.site,
            heads=self.heads,
            positions=self.positions,
            pool=self.pool,
            window=self.window,
            project=readout_flags.project or (),
            lens=readout_flags.lens,
            encode=readout_flags.encode,
            steers=steers,
            template_options=prompt_flags.template_options,
            bos=prompt_flags.bos,
        )
