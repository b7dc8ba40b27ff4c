"""The last check at the start: a score, through the very code that answers calls, against the model's own logits."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from steerline_data.positions import parse_positions
from steerline_data.sites import Site
from steerline_server.engines.base import ModelInfo
from steerline_server.engines.edits.edit import CaseList, Edit
from steerline_server.engines.edits.operators import Patch
from steerline_server.engines.items import Choices, Item, Output
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.own_pass import FAILURES, OwnPass

_CHOICES = 16
_ROUNDING, _COARSE_ROUNDING = 1e-4, 0.05  # as shares of the largest logit


def wrong_answer(run: Callable[[Sequence[Item]], list[Output]], own: OwnPass, model: ModelInfo) -> str:
    """Says how the score differs from the model's own, or gives ''.

    The model's own last states are patched in, since the blocks' rounding builds up too far to compare through them.
    The first case takes logprobs from all logits, and the second takes only its choices' logits.
    """
    states = own.output(-1).float().cpu().numpy()
    last_block = Site(model.layers - 1)
    everywhere = parse_positions("all")
    cases = [(Edit(last_block, everywhere, Patch(states, np.arange(len(states)))),) for _ in range(2)]
    tokens = np.unique(np.linspace(0, model.vocabulary - 1, _CHOICES).astype(int)).tolist()
    choices = Choices(tuple((token,) for token in tokens), logits_suffice=True)
    try:
        with torch.inference_mode():
            [output] = run([Item(tuple(own.tokens.tolist()), CaseList(cases), choices)])
    except FAILURES as failure:
        if is_out_of_memory(failure):
            raise
        return f"our score of it fails ({type(failure).__name__}: {failure})"
    assert output.logprobs is not None

    logits = own.logits[-1]
    whole, partial = output.logprobs - logits.log_softmax(-1)[tokens].cpu().numpy()
    error = np.abs([whole, partial - partial.mean()]).max()  # the second is off by a constant
    allowed = (_COARSE_ROUNDING if own.rounds_coarsely else _ROUNDING) * max(float(logits.abs().max()), 1)
    return "" if error <= allowed else f"our scores differ from its own by {error:.2g} nats"
