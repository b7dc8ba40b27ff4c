"""The method `tune`."""

import asyncio
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from steerline.judging.chats import takes_system_prompts
from steerline.judging.judges import JudgeLike, open_judge
from steerline.methods.common import Folder, Methods
from steerline.staged_progress import OnStage
from steerline_data.specs import TemplateOptions
from steerline_data.trait import Trait
from steerline_data.tuning import DEFAULT_MAX_TOKENS, TuneSpec

if TYPE_CHECKING:
    from steerline.async_client import AsyncClient
    from steerline_data.tuned.record import Tuned


class TuningMethods(Methods):
    async def tune(
        self,
        trait: str | os.PathLike[str] | Trait,
        *,
        judge: JudgeLike = None,
        methods: Sequence[str] | None = None,
        out: Folder | None = None,
        seed: int = 0,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        portable: bool = False,
        template_options: TemplateOptions = None,
        bos: bool = False,
        progress: OnStage | None = None,
    ) -> "Tuned":
        """Searches for a steer that gives replies a trait, and tests it on questions that the search has not seen.

        `trait` is a sentence such as "talks like a pirate", a `Trait`, or a trait file. `methods` are among "means"
        and "train", and by default all that the engine has. With `out`, the result is saved in that folder, and the
        same call resumes it. With `portable`, it tries only steers that `export` and `bake` keep whole.
        `progress(stage, done, total)` is told of each stage. A search that finds no steer returns its reason, and
        warns.
        """
        # These import polars and scikit-learn, which are slow to load.
        from steerline.tuning.questions import questions_for
        from steerline.tuning.search import search
        from steerline.tuning.settings import check_questions, checked_methods, search_settings
        from steerline.tuning.stages import open_stages
        from steerline.tuning.workbench import Workbench
        from steerline_data.readers.traits import as_trait
        from steerline_data.tuned.saving import check_tuned_folder

        model = cast("AsyncClient", self)
        wanted = as_trait(trait)
        spec = TuneSpec(
            methods=methods,
            seed=seed,
            max_tokens=max_tokens,
            portable=portable,
            template_options=template_options,
            bos=bos,
        )
        questions = questions_for(wanted, spec.seed)
        folder = None if out is None else Path(out)
        if folder:
            check_tuned_folder(folder)
        info = await self.runner.info()
        chosen_methods = checked_methods(spec, info)
        await check_questions(model, spec, questions)
        has_system_role = await takes_system_prompts(self.runner)

        async with open_judge(self.runner, judge) as chosen_judge:
            settings = search_settings(spec, wanted, questions, info, chosen_methods, chosen_judge.name)
            with open_stages(folder, settings) as stages:
                bench = Workbench(model, chosen_judge, wanted, spec, stages, has_system_role, progress)
                tuned = await search(bench, info, questions, chosen_methods)
                if folder:
                    await asyncio.to_thread(tuned.save, folder)
        if not tuned.works:
            warnings.warn(f"tune found no steer that works for {wanted.description!r}. {tuned.reason}", stacklevel=1)
        return tuned
