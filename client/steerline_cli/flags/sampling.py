"""The flags that say how to sample."""

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from steerline_data.generating import Sampling


@dataclass(frozen=True)
class SamplingFlags:
    """The fields of `Sampling`, which `--help` cannot wait to import. A test holds the names and defaults equal."""

    max_tokens: Annotated[int, Option(help="The most tokens to add to each prompt.")] = 16
    temperature: Annotated[float, Option(help="0 is greedy.")] = 1.0
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens that hold this much.")] = 1.0
    top_k: Annotated[int, Option(help="Sample from this many of the likeliest tokens. 0 means all.")] = 0
    min_p: Annotated[float, Option(help="Leave out tokens less likely than this share of the likeliest.")] = 0.0
    repetition_penalty: Annotated[float, Option(help="Over 1, discourages the prompt's and answer's tokens.")] = 1.0
    presence_penalty: Annotated[float, Option(help="Is taken from the logit of each token in the answer.")] = 0.0
    frequency_penalty: Annotated[float, Option(help="The same, for each time that the answer has it.")] = 0.0
    n: Annotated[int, Option("--n", "-n", help="How many samples to draw for each prompt and case.")] = 1
    seed: Annotated[int | None, Option(help="Makes the samples repeat. Each row's seed is drawn from it.")] = None
    stop: Annotated[list[str] | None, Option(help="A string that ends the text. May be repeated.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end-of-text tokens.")] = False

    def read(self) -> "Sampling":
        from steerline_data.generating import Sampling

        return Sampling(**asdict(replace(self, stop=self.stop or [])))
