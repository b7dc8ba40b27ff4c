"""The arguments that `export` and `bake` share, and all that can be refused of them without a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from steerline.client import LaunchOptions
from steerline.methods.options import TextOptions, check_keywords, only
from steerline.runner.block import PromptBlock, Prompts
from steerline.runner.runner import VectorSets, distinct_sets
from steerline.runner.task import OnProgress
from steerline.staged_progress import OnStage, begin_stage
from steerline_data.errors import SteerlineError, error_context
from steerline_data.portable import DEFAULT_MIN_KEPT
from steerline_data.prompt import Prompt
from steerline_data.sae import Sae
from steerline_data.steer import Steer
from steerline_data.validation import listed
from steerline_data.vectors import Vectors


class PortableOptions(TextOptions, LaunchOptions, total=False):
    vectors: VectorSets
    prompts: Prompts | None  # on whose replies the result is measured; by default, neutral questions
    min_kept: float  # the least share of the effect that the result must keep
    progress: OnStage | None


@dataclass(frozen=True)
class Request:
    steers: Sequence[Steer]
    sets: Sequence[Vectors | Sae]
    prompts: Sequence[Prompt] | None
    min_kept: float
    text_options: TextOptions
    launch_options: LaunchOptions
    on_stage: OnStage | None

    @classmethod
    def of(cls, function: str, steers: Sequence[Steer], options: PortableOptions) -> "Request":
        check_keywords(function, options, PortableOptions)
        steers = listed(steers, Steer, "steers", "Steer objects, such as a Tuned's `steers`")
        if not steers:
            raise SteerlineError(f"there is no steer to {function}; give steers (--steer or --tuned)")
        for number, steer in enumerate(steers):
            with error_context(f"steer {number} cannot be taken away"):
                _check_same_for_every_token(steer)
        min_kept = options.get("min_kept", DEFAULT_MIN_KEPT)
        if not isinstance(min_kept, Real) or not min_kept <= 1:  # which NaN fails too
            raise SteerlineError(f"min_kept must be a share of at most 1, not {min_kept!r:.40}")
        return cls(
            steers=steers,
            sets=distinct_sets(options.get("vectors"), [steer.sae for steer in steers]),
            prompts=_read_prompts(options.get("prompts")),
            min_kept=min_kept,
            text_options=only(TextOptions, options),
            launch_options=only(LaunchOptions, options),
            on_stage=options.get("progress"),
        )

    def progress(self, stage: str) -> OnProgress | None:
        return begin_stage(self.on_stage, stage)


def _check_same_for_every_token(steer: Steer) -> None:
    """Refuses a steer that picks its tokens. One that acts on all of a reply is widened to the prompt, and measured."""
    positions = steer.parsed_positions()
    if steer.when is not None:
        raise SteerlineError("it has a gate, and the result would act on every token; leave `when` out, or serve it")
    if steer.encoder:
        raise SteerlineError("a feature's clamp runs the SAE on every token; use the op 'add', or serve it")
    if positions.spans:
        raise SteerlineError(
            f"it acts on the span @{positions.spans[0]}, and the result would act on every token; "
            "give it the positions all or reply, or serve it"
        )
    if not positions.after_prompt:
        raise SteerlineError(
            f"its positions, {steer.positions!r}, end with the prompt, and the result would act on every generated "
            "token too; give it the positions all or reply, or serve it"
        )


def _read_prompts(given: Prompts | None) -> list[Prompt] | None:
    if given is None:
        return None
    prompts = list(PromptBlock.of(given).without_choices().prompts.values())
    if any(prompt.steers for prompt in prompts):
        raise SteerlineError("a prompt has steers of its own, which are not taken away; leave them out")
    return prompts
