"""What a server finds out about an SAE when it gets one, by running its model on a sample of text."""

from contextlib import aclosing

import numpy as np
from numpy.typing import NDArray

from steerline_data.prompt import Prompt
from steerline_data.sae import Sae
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.sae_reading import SaeReading
from steerline_server.engines.readouts.states import Activations, Features, States, StateValues
from steerline_server.engines.tokens import Ids
from steerline_server.scheduling.chunks import Usage
from steerline_server.scheduling.scheduler import Scheduler
from steerline_server.tokenization.tokens import Tokenizer

# Model-written, and of several kinds, so that its mean state is that of no one of them. It is always the same, so an
# SAE's features never depend on what else a job holds.
_SAMPLE = (
    "The council voted 7 to 4 on Tuesday to close the old bridge, after engineers found cracks in two of its piers. "
    '"We had no choice," the mayor said. Repairs should cost $2.5 million and end by March 2031.\n\n'
    "Honestly, I didn't expect to like this book, but I stayed up until three! Has anyone read the sequel?\n\n"
    "Heat the oil, add the chopped onions, and stir until they soften. Plants turn light into sugar, and enzymes "
    "speed up each step of that reaction.\n\n"
    "def total(prices):\n    return sum(p for p in prices if p > 0)\n\n"
    "She waited by the window while the rain fell, wondering whether her brother would come home that night."
)
_CLEARLY_LESS = 0.99  # of the error: where states have almost no mean, the two ways tie, and none is centred


async def fit_to_model(sae: Sae, scheduler: Scheduler, tokenizer: Tokenizer) -> Sae:
    """Gives the SAE the model's mean state and, if its files do not say, the centring that reconstructs better."""
    if "features" not in scheduler.engine.info.readouts:
        return sae  # this engine never runs an encoder
    sample = tokenizer.encode(Prompt(_SAMPLE), any_length=True, bos=sae.settings.bos)
    tokens = sample.context[: tokenizer.max_tokens]
    mean_state = await _mean(scheduler, tokens, sae, encoded=False)
    if sae.settings.center is not None:
        return sae.on_model(mean_state, sae.settings.center)

    plain = await _fit(scheduler, tokens, sae.on_model(mean_state, center=False))
    centred = await _fit(scheduler, tokens, sae.on_model(mean_state, center=True))
    # An SAE that explains nothing either way is no evidence of how it was trained.
    is_better = centred.squared_error < min(_CLEARLY_LESS * plain.squared_error, centred.squared_deviation)
    return sae.on_model(mean_state, center=bool(is_better))


async def _fit(scheduler: Scheduler, tokens: Ids, trial: Sae) -> SaeReading:
    """Returns the trial's mean reading. The device holds its weights while it lives, so trials run one at a time."""
    return SaeReading.of(await _mean(scheduler, tokens, trial, encoded=True))


async def _mean(scheduler: Scheduler, tokens: Ids, sae: Sae, encoded: bool) -> NDArray[np.float32]:
    """Returns the mean, without position 0, of the states at the SAE's site, or of what the SAE reads from them."""
    sites = (sae.layer_site,)
    view = Features(sae) if encoded else Activations(scheduler.engine.info.width(sites[0]))
    wanted = States(sites, range(1, len(tokens)), view, pooled=True)
    async with aclosing(scheduler.run([Item(tokens, CaseList([()]), (wanted,))], Usage())) as stream:
        [output] = await anext(stream)
    return output.of(StateValues).values.ravel()
