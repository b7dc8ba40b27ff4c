"""The result of `features`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from steerline_data.errors import SteerlineError
from steerline_data.features.record import Feature
from steerline_data.files import atomic_write

if TYPE_CHECKING:
    import polars as pl


class Features(Mapping[int, Feature]):
    """Maps each feature's number to what a dump shows of it. `print` gives it as text, and `save` as a page."""

    def __init__(self, features: Sequence[Feature], title: str, notes: Sequence[str]) -> None:
        self._by_number = {feature.number: feature for feature in features}
        self.title = title
        self.notes = list(notes)  # what was read, and why anything is missing

    def __getitem__(self, number: int) -> Feature:
        return self._by_number[number]

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_number)

    def __len__(self) -> int:
        return len(self._by_number)

    def __repr__(self) -> str:
        return f"Features({list(self)})"

    def __str__(self) -> str:
        from steerline_data.features.text import as_text

        return as_text(self.title, self.notes, self.values(), coloured=False).plain

    def summary(self) -> "pl.DataFrame":
        """Returns a row for each feature: its `mean`, `max`, `share`, `active` and `promotes`."""
        import polars as pl

        schema = pl.Schema(
            {
                "feature": pl.Int32(),
                "mean": pl.Float64(),
                "max": pl.Float64(),
                "share": pl.Float64(),
                "active": pl.Int64(),
                "promotes": pl.List(pl.String),
            }
        )
        rows = [
            {
                "feature": feature.number,
                "mean": feature.mean,
                "max": feature.max,
                "share": feature.share,
                "active": feature.active,
                "promotes": feature.promotes,
            }
            for feature in self.values()
        ]
        return pl.DataFrame(rows, schema)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page, which needs no script and no other file."""
        from steerline_data.display import shade
        from steerline_data.pages import environment

        check_page_name(Path(path))
        template = environment("steerline_data.features").get_template("features.html")
        page = template.render(title=self.title, notes=self.notes, features=list(self.values()), shade=shade)
        with atomic_write(Path(path)) as partial:
            partial.write_text(page, encoding="utf-8")


def check_page_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise SteerlineError(f"the features are saved as a web page; give a name that ends in .html, not {path}")
