"""What was found out about some of an SAE's features."""

from dataclasses import dataclass

from steerline_data.features.contexts import Context, Piece


@dataclass(frozen=True)
class Feature:
    """One feature in one dump. Position 0 is left out of every figure."""

    number: int
    active: int  # the tokens on which it is
    share: float  # of all tokens
    mean: float  # over all tokens, as in the dump's summary
    max: float
    promotes: tuple[str, ...] | None  # the lens of its decoder row, or None where that cannot be had
    strongest: tuple[Context, ...]
    middling: tuple[Context, ...]

    @property
    def activity(self) -> str:
        """Says in a sentence how often and how strongly it is active."""
        if not self.active:
            return "Never active in this dump."
        tokens = "token" if self.active == 1 else "tokens"
        return f"Active on {self.active:,} {tokens} ({self.share * 100:.3g}%), up to {self.max:.4g}."

    @property
    def contexts_by_heading(self) -> dict[str, tuple[Context, ...]]:
        by_heading = {"Strongest": self.strongest, "Middling": self.middling}
        return {heading: contexts for heading, contexts in by_heading.items() if contexts}

    def strength(self, piece: Piece) -> float:
        """Returns the piece's activation as a share of this feature's highest, by which the piece is shaded."""
        return (piece.activation or 0) / self.max
