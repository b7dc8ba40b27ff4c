"""What `export` and `bake` return, and the refusal of a result that keeps too little."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from steerline_data.errors import SteerlineError


@dataclass(frozen=True)
class Portable:
    """A steer that has been taken away. `print` it for how much of its effect it keeps."""

    path: Path
    kept: float  # the share of the live steer's effect: 1 for an exact copy, and 0 for no steer at all
    kept_low: float | None  # its 95% interval over the prompts, which takes two or more
    kept_high: float | None
    effect: float  # how far the live steer moves a reply token's logprob, on average, in nats
    replies: int  # on which those were measured
    dtype: str  # in which they were
    differences: Sequence[str]  # each way in which it is not the live steer

    def __str__(self) -> str:
        lines = [
            f"{self.path} keeps {self._share()} of the live steer's effect.",
            f"On {self.replies} replies, that steer moves a token's logprob by {self.effect:.2g} nats on average.",
            *(f"- {difference}" for difference in self.differences),
        ]
        return "\n".join(lines)

    def check_keeps(self, min_kept: float) -> None:
        if self.kept >= min_kept:
            return
        lines = [
            f"the result would keep {self._share()} of the live steer's effect, and {min_kept:.0%} is needed, so "
            f"nothing is written to {self.path}.",
            *(f"- {difference}" for difference in self.differences),
        ]
        if self.dtype != "float32":
            lines.append(f"- In {self.dtype}, rounding counts as lost. --dtype float32 measures without it.")
        lines.append(
            "An absolute addition at the positions all is kept whole, and `tune --portable` finds one. So is a "
            "projection at attn_out and mlp_out. To accept this result, lower min_kept (--min-kept)."
        )
        raise SteerlineError("\n".join(lines))

    def _share(self) -> str:
        if self.kept_low is None or self.kept_high is None:
            return f"{self.kept:.1%}"
        return f"{self.kept:.1%} [{self.kept_low:.1%}, {self.kept_high:.1%}]"
