"""The last check at the start: a score, through the very code that answers calls, against the model's own logits."""

import numpy as np
import torch

from steerline_data.positions import parse_positions
from steerline_data.sites import Site
from steerline_server.engines.base import ModelInfo, never_pause, nothing_follows
from steerline_server.engines.edits.edit import CaseList, Edit
from steerline_server.engines.edits.operators import Patch
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.choices import ChoiceLogprobs, Choices
from steerline_server.engines.torch.memory import is_out_of_memory
from steerline_server.engines.torch.models.own_pass import FAILURES, OwnPass
from steerline_server.engines.torch.plain.path import PlainPath
from steerline_server.engines.torch.shared.path import SharedPath

_CHOICES = 16
# The error that is allowed, as a share of the largest logit: in float32, and in half precision or when quantised.
_ROUNDING = 1e-4
_COARSE_ROUNDING = 0.05


def wrong_answer(path: SharedPath | PlainPath, own_pass: OwnPass, model: ModelInfo) -> str:
    """Says how the score differs from the model's own, or gives ''.

    The model's own last states are patched in, since the blocks' rounding builds up too far to compare through them.
    The first case takes logprobs from all logits, and the second takes only its choices' logits.
    """
    states = own_pass.outputs[-1].float().cpu().numpy()
    last_block = Site(model.layers - 1)
    everywhere = parse_positions("all")
    cases = []
    for _ in range(2):  # no two patches count as the same effect, so the cases share no steered row
        patch = Patch(states, state_of_position=np.arange(len(states)))
        cases.append((Edit(last_block, everywhere, patch),))
    evenly_spaced = np.linspace(0, model.vocabulary - 1, _CHOICES).astype(int)
    tokens = np.unique(evenly_spaced).tolist()
    choices = Choices(tuple((token,) for token in tokens), logits_suffice=True)
    item = Item(tuple(own_pass.tokens.tolist()), CaseList(cases), (choices,))
    try:
        with torch.inference_mode():
            [output] = path.run([item], never_pause, nothing_follows).outputs
    except FAILURES as failure:
        if is_out_of_memory(failure):
            raise
        return f"our score of it fails ({type(failure).__name__}: {failure})"

    logits = own_pass.logits[-1]
    expected = logits.log_softmax(-1)[tokens].cpu().numpy()
    first_errors, second_errors = output.of(ChoiceLogprobs).logprobs - expected
    second_errors -= second_errors.mean()  # bare logits are off by a constant
    error = np.abs([first_errors, second_errors]).max()
    share = _COARSE_ROUNDING if own_pass.rounds_coarsely else _ROUNDING
    if error <= share * max(float(logits.abs().max()), 1):
        return ""
    return f"our scores differ from its own by {error:.2g} nats"
