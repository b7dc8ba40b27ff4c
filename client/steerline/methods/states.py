"""Hidden states: into memory, into a folder, or onto the server's disk."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from steerline.methods.common import Folder, Job, Methods, corpus_of
from steerline.methods.options import CaptureOptions, StateOptions, check_keywords, only
from steerline.runner import sinks
from steerline.runner.block import Prompts
from steerline_data.errors import SteerlineError
from steerline_data.specs import CaptureSpec
from steerline_data.store.manifest import Kind
from steerline_data.store.results import Results, load


class StateMethods(Methods):
    async def capture(
        self,
        prompts: Prompts,
        *,
        choices: Sequence[str] = (),
        values: Sequence[float] = (),
        out: Folder | None = None,
        scores_out: Folder | None = None,
        **options: Unpack[CaptureOptions],
    ) -> Results:
        """Returns hidden states: by default each prompt's last token at every layer.

        With choices, the result's `scores` are those of the same pass. With `out`, they need a folder, `scores_out`.
        """
        check_keywords("capture", options, CaptureOptions)
        spec = CaptureSpec(choices=choices, values=values, **only(StateOptions, options))
        if out is None:
            if scores_out is not None:
                raise SteerlineError("scores_out goes with out; in memory, the result has the scores")
            corpus = await corpus_of(prompts, options)
            job = Job(self.runner, spec, corpus, options.get("vectors"), options)
            return await sinks.to_states(await job.task_for_memory())
        results = await self._capture_to_folders(spec, prompts, out, scores_out, options)
        if scores_out is not None:
            results.scores = load(scores_out).scan().collect()
        return results

    async def dump(
        self,
        prompts: Prompts,
        out: Folder,
        *,
        choices: Sequence[str] = (),
        values: Sequence[float] = (),
        scores_out: Folder | None = None,
        **options: Unpack[CaptureOptions],
    ) -> Results:
        """Runs `capture` into the folder `out`, and returns that folder. The same pass's scores go to `scores_out`."""
        check_keywords("dump", options, CaptureOptions)
        spec = CaptureSpec(choices=choices, values=values, **only(StateOptions, options))
        return await self._capture_to_folders(spec, prompts, out, scores_out, options)

    async def _capture_to_folders(
        self, spec: CaptureSpec, prompts: Prompts, out: Folder, scores_out: Folder | None, options: CaptureOptions
    ) -> Results:
        corpus = await corpus_of(prompts, options, out, scored=scores_out is not None)
        folders: dict[Kind, Folder] = {"dump": out}
        if scores_out is not None:
            if not spec.choices and not all(prompt.choices for prompt in corpus.first.prompts.values()):
                raise SteerlineError("scores_out needs choices")
            if Path(scores_out).resolve().is_relative_to(Path(out).resolve()):
                raise SteerlineError("scores_out must be a folder outside the dump's")
            folders["score"] = scores_out
        elif spec.choices:
            raise SteerlineError("choices need scores_out, a folder for their scores")
        return await Job(self.runner, spec, corpus, options.get("vectors"), options).to_folders(folders)

    async def dump_on_server(self, prompts: Prompts, name: str, **options: Unpack[CaptureOptions]) -> None:
        """Runs `capture` into the folder `name` under the server's --data-dir. No activation crosses the network."""
        check_keywords("dump_on_server", options, CaptureOptions)
        spec = CaptureSpec(**only(StateOptions, options))
        corpus = await corpus_of(prompts, options, scored=False)
        task = await Job(self.runner, spec, corpus, options.get("vectors"), options).checked_task()
        await sinks.to_server(task, name)
