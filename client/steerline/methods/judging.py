"""Judging replies: whether each shows a trait, and whether it is fluent."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from steerline.judging.judges import JudgeLike, open_judge
from steerline.judging.running import Judging
from steerline.judging.table import table_of
from steerline.methods.common import Folder, Methods
from steerline.runner.task import OnProgress
from steerline_data.errors import SteerlineError
from steerline_data.trait import Trait

if TYPE_CHECKING:
    import polars as pl

    from steerline.judging.table import Texts


class JudgingMethods(Methods):
    async def judge(
        self,
        texts: "Texts",
        trait: str | os.PathLike[str] | Trait,
        *,
        judge: JudgeLike = None,
        questions: Sequence[str] | None = None,
        out: Folder | None = None,
        progress: OnProgress | None = None,
    ) -> "pl.DataFrame":
        """Returns the replies with `trait` and `fluency`, each from 0 to 1. From 0.5 on, a reply has that quality.

        `texts` are strings, perhaps with their `questions`, or the table or the folder of `complete`. `judge` decides
        `trait`: a function of a question and a reply, another client, or an address such as
        "MODEL@http://localhost:8000/v1". This client's model measures `fluency`.
        """
        from steerline_data.readers.traits import as_trait

        description = as_trait(trait).description
        table = await asyncio.to_thread(table_of, texts, questions)
        if isinstance(texts, str | os.PathLike) and out is not None:
            check_apart(Path(texts), Path(out))
        async with open_judge(self.runner, judge) as chosen:
            judging = Judging(self.runner, chosen, description, table, progress)
            if out is None:
                return await judging.to_memory()
            return await judging.to_folder(Path(out))


def check_apart(results: Path, out: Path) -> None:
    """Refuses an `out` that is the results themselves, or lies in their folder, where it would be read with them."""
    if out.resolve().is_relative_to(results.resolve()):
        raise SteerlineError(f"judge leaves {results} as it is; choose a new folder outside it")
