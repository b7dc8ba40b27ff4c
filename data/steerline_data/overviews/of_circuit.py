"""The overview of a circuit: its first edges, and the faithfulness at each size."""

from typing import TYPE_CHECKING

from steerline_data.overviews.overview import Listing, Overview, PicturePath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from steerline_data.circuits.circuit import Circuit

_MOST_EDGES = 20  # of tens of thousands


class CircuitOverview(Overview):
    picture_caption = "The first edges, and their faithfulness"

    def __init__(self, circuit: "Circuit", most_rows: int | None) -> None:
        self._circuit = circuit
        description = circuit.description
        title = f"A circuit of {circuit.pairs:,} pairs on {description.model} ({description.dtype})"
        measure = circuit.measure.replace("expected", "expected value")
        explanation = f"The measure is the {measure}. A positive score moves it towards the source's."
        first = circuit.edges.head(min(most_rows or _MOST_EDGES, _MOST_EDGES))
        first = first.with_columns(first["input"].fill_null(""))
        listings = [
            Listing(f"The first {len(first)} of {len(circuit.edges):,} edges", first),
            Listing(
                "Faithfulness, as a share of the way from prompt to source, with its 95% interval", circuit.faithfulness
            ),
        ]
        cautions = []
        if circuit.is_scored_on_its_pairs:
            cautions.append(
                "These pairs chose the edges, so this flatters. To check them, run other pairs with --edges DIR."
            )
        super().__init__(title, [explanation], listings, most_rows, cautions)

    def plot(self, path: PicturePath = None) -> "Figure":
        return self._circuit.plot(path)
